"""Importing this makes every save take longer than the launcher's 5-second kill timer."""

import time

from trainyard import atomic_files

_publish = atomic_files.publish_folder


def publish_slowly(draft, folder):
    if folder.name.startswith("checkpoint-"):
        time.sleep(8)
    _publish(draft, folder)


atomic_files.publish_folder = publish_slowly
