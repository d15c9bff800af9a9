from trainyard.text_files import is_unicode


def is_garbled(text: str) -> bool:
    return "\0" in text or not is_unicode(text)
