"""The Python API, the installed command, and the few small pieces that every other package shares."""

from trainyard.api import DocumentLabeller, LineDetector, Speech, SpeechEditor, SpeechSynthesizer, TextGenerator, load
from trainyard.errors import UserError

__version__ = "0.1.0"
__all__ = [
    "DocumentLabeller",
    "LineDetector",
    "Speech",
    "SpeechEditor",
    "SpeechSynthesizer",
    "TextGenerator",
    "UserError",
    "load",
]
