"""Communication methods, one to a file."""

from heedful.methods.base import Broadcast, Cues, Heard, Inbox, Message, Method, Sizes, Weights

__all__ = ["Broadcast", "Cues", "Heard", "Inbox", "Message", "Method", "Sizes", "Weights"]
