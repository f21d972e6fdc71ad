"""Which of mmdet's heads are served and which are refused. Not every stack has every name."""

from __future__ import annotations

SERVED = (
    'AnchorHead',
    'AscendAnchorHead',
    'AscendRetinaHead',
    'AscendSSDHead',
    'ATSSHead',
    'AutoAssignHead',
    'BoxInstBboxHead',
    'CenterNetUpdateHead',
    'CondInstBboxHead',
    'DDODHead',
    'FCOSHead',
    'FoveaHead',
    'FreeAnchorRetinaHead',
    'FSAFHead',
    'GFLHead',
    'LADHead',
    'LDHead',
    'NASFCOSHead',
    'PAAHead',
    'PISARetinaHead',
    'PISASSDHead',
    'RepPointsHead',
    'RetinaHead',
    'RetinaSepBNHead',
    'RTMDetHead',
    'RTMDetInsHead',
    'RTMDetInsSepBNHead',
    'RTMDetSepBNHead',
    'SABLRetinaHead',
    'SSDHead',
    'TOODHead',
    'VFNetHead',
    'YOLOFHead',
    'YOLOV3Head',
    'YOLOXHead',
)

_PROPOSALS = 'it makes proposals, which it suppresses level by level and not by class'
_QUERIES = 'it predicts a set from learned queries, with no dense candidates to suppress'
_MASKS = 'it predicts masks, not boxes'

#: These and their subclasses, with the reason.
REFUSED = {
    'RPNHead': _PROPOSALS,
    'CascadeRPNHead': _PROPOSALS,
    'GARPNHead': _PROPOSALS,
    'EmbeddingRPNHead': _QUERIES,
    'GuidedAnchorHead': 'it predicts its own anchors and masks them by location',
    'YOLACTHead': 'it suppresses with Fast NMS, over mask coefficients',
    'CenterNetHead': 'it takes peaks of a heat map in place of suppression',
    'CornerHead': 'it pairs corner keypoints, and has no box for each prior',
    'ATSSVLFusionHead': 'its classes are the tokens of a text prompt',
    'DETRHead': _QUERIES,
    'MaskFormerHead': _QUERIES,
    'SOLOHead': _MASKS,
    'BaseMaskHead': _MASKS,
    'YOLACTProtonet': _MASKS,
    'YOLACTSegmHead': _MASKS,
    'CLRHead': 'it predicts lanes, not boxes',
}

#: Whether a stock head predicts a score factor. The nearest base class that is listed decides.
HAS_FACTOR = {
    **dict.fromkeys(('ATSSHead', 'DDODHead', 'FCOSHead'), True),
    **dict.fromkeys(('SABLRetinaHead', 'YOLOV3Head', 'YOLOXHead'), True),
    **dict.fromkeys(('RTMDetHead', 'TOODHead', 'VFNetHead', 'AnchorHead', 'AnchorFreeHead'), False),
}


def is_stock(cls: type) -> bool:
    return cls.__module__.startswith('mmdet.')


def stock_names(cls: type) -> list[str]:
    """The names of mmdet's own classes among ``cls`` and its bases, nearest first."""
    return [base.__name__ for base in cls.__mro__ if is_stock(base)]


def refusal(names: list[str]) -> str | None:
    """Why a head with these ``stock_names`` cannot be served, if it cannot."""
    for name in names:
        if name in REFUSED:
            head = next(other for other in names if other != 'BaseDenseHead')
            return f'mmdet_postproc does not serve {head}: {REFUSED[name]}'
    return None
