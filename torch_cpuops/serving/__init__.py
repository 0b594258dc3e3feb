"""An OpenAI-compatible server for one model. It needs the `serve` extra."""

from .app import embedding_app as embedding_app
from .app import text_app as text_app
from .embeddings import Embedder as Embedder
from .model import TextModel as TextModel
from .prompting import Prompter as Prompter
from .server import serve as serve
