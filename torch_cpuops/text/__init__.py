"""Between text and tokens, for the commands and the server: templates, prompts and answers."""

from .pieces import text_stream as text_stream
from .pieces import token_bytes as token_bytes
from .prompts import MOST_CHARACTERS as MOST_CHARACTERS
from .prompts import Prompt as Prompt
from .prompts import check_size as check_size
from .prompts import from_messages as from_messages
from .prompts import from_rendered as from_rendered
from .prompts import from_text as from_text
from .prompts import from_tokens as from_tokens
from .reasoning import Marks as Marks
from .reasoning import as_message as as_message
from .reasoning import reasoning_marks as reasoning_marks
from .reasoning import template_source as template_source
from .template import Message as Message
from .template import Renderer as Renderer
from .template import TemplateError as TemplateError
from .template import check_options as check_options
