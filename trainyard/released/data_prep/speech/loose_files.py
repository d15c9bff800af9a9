from data_prep.speech.audio_finder import is_audio as is_audio
