"""What the model card says about a language model, by its kind of speech tokens."""

from modeling.cosyvoice.config import BUILT_IN_CODEC, COSYVOICE3_TOKENIZER, FROM_DATA, OFFICIAL_TOKENIZER
from modeling.cosyvoice.text_tokenizer import COSYVOICE3_PREAMBLE, END_OF_PROMPT

COSYVOICE3_DESCRIPTION = f"""\
A CosyVoice3 language model. The official CosyVoice runtime opens this folder as a model. Its input must begin with an
instruction and `{END_OF_PROMPT}`:

```python
from cosyvoice.cli.cosyvoice import AutoModel

model = AutoModel(model_dir="PATH/TO/THIS/FOLDER")
text = "{COSYVOICE3_PREAMBLE}{END_OF_PROMPT}Close the gate."
pieces = [piece["tts_speech"] for piece in model.inference_sft(text, model.list_available_spks()[0])]
```"""
DESCRIPTIONS = {
    OFFICIAL_TOKENIZER: "A CosyVoice2 language model. The official CosyVoice runtime opens this folder as a model.",
    COSYVOICE3_TOKENIZER: COSYVOICE3_DESCRIPTION,
    BUILT_IN_CODEC: "A text-to-speech model over Trainyard's built-in codec, which is far from CosyVoice's quality.",
    FROM_DATA: "A CosyVoice2-style language model from text to the speech tokens of its training data.",
}
