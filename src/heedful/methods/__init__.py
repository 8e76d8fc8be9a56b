"""Communication methods, one to a file, and the types that a method of your own works with."""

from heedful.methods.base import Broadcast, Method
from heedful.methods.types import Batch, Cues, Heard, Inbox, Message, Sizes, Weights

__all__ = ["Batch", "Broadcast", "Cues", "Heard", "Inbox", "Message", "Method", "Sizes", "Weights"]
