"""Records llama.cpp's tokens for the test vocabularies.

pip install llama-cpp-python==0.3.38
python -m tests.gguf.vocabularies.record
"""

import json
import lzma

from .oracle import Oracle
from .samples import RECORDING, TEXTS, VOCABULARIES

if __name__ == "__main__":
    tokens = {name: [*map(Oracle.of(make()).encode, TEXTS)] for name, make in VOCABULARIES.items()}
    RECORDING.write_bytes(lzma.compress(json.dumps(tokens).encode()))
