"""The TFLite and Circle file formats."""

from circlefuse.formats.finishing import finished
from circlefuse.formats.reader import read_model
from circlefuse.formats.writer import Pieces, default_format, pieces_of, size_of, write_model

__all__ = ["Pieces", "default_format", "finished", "pieces_of", "read_model", "size_of", "write_model"]
