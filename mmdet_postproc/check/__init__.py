"""The ``check`` command: does the plugin really run, and with which settings?"""
