"""The Python API, the installed command, and the few small pieces that every other package shares."""

from trainyard import telemetry
from trainyard.api import DocumentLabeller, LineDetector, Speech, SpeechEditor, SpeechSynthesizer, TextGenerator, load
from trainyard.errors import UserError

telemetry.switch_off()  # Every script, the command and the API come by here.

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
