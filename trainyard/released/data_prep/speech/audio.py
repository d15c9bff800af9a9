UNREADABLE_SUFFIXES = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")  # FFmpeg reads these now.
