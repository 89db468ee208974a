"""Record files, sample files and the dataset master."""

from ._master import DroppedTask, Master, MasterClient, MasterStatus
from ._records import RecordReader, RecordWriter
from ._samples import Batch, Feeder, SampleWriter, parse_sample

__all__ = [
    "Batch",
    "DroppedTask",
    "Feeder",
    "Master",
    "MasterClient",
    "MasterStatus",
    "RecordReader",
    "RecordWriter",
    "SampleWriter",
    "parse_sample",
]
