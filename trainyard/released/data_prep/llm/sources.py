import logging

logger = logging.getLogger("data_prep.llm.sources")
