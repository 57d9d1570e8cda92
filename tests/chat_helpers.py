"""Chat templates of different habits, and ways to see what a record teaches.

Each template marks its answers with transformers' `generation` tag, which mindtrain never reads. transformers'
own mask is therefore an independent answer to what should be taught.
"""

import re

import tokenizers
import transformers
from helpers import ready_job, small_recipe

from mindtrain.data.tokenizers.classes import ByteTokenizer

# Like Qwen3's: it writes tools, and keeps reasoning only after the last question.
REWRITING = """\
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}<|open|>tools{% for tool in tools %} {{ tool | tojson }}{% endfor %}<|close|>{% endif %}
{%- for m in messages %}
    {{- '<|open|>' + m.role + ':' }}
    {%- if m.role != 'assistant' %}{{ m.content }}<|close|>
    {%- else %}
        {%- set thinks = loop.index0 > last.question %}
        {%- set is_prompted = thinks and enable_thinking is false and not m.reasoning_content %}
        {%- if is_prompted %}<think></think>{% endif %}
        {%- generation %}
            {%- if thinks and not is_prompted %}<think>{{ m.reasoning_content }}</think>{% endif %}
            {{- m.content }}
            {%- for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|close|>
        {%- endgeneration %}
    {%- endif %}
    {{- '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<|open|>assistant:{% if enable_thinking is false %}<think></think>{% endif %}
{%- endif %}"""
# Like Mistral's: it trims, has no headers or generation prompt, moves the system turn, and writes the ids of calls.
BRACKETS = """\
{%- set last = namespace(question=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif %}{% endfor %}
{{- '<|open|>' }}
{%- for m in messages %}
    {%- if m.role == 'user' %}
        {%- if loop.index0 == last.question and tools %}[TOOLS]{{ tools | tojson }}{% endif %}
        {{- '[ASK] ' }}
        {%- if loop.index0 == last.question and messages[0].role == 'system' %}{{ messages[0].content }}|{% endif %}
        {{- m.content | trim }} [/ASK]
    {%- elif m.role == 'tool' %}[RESULT]{{ {'result': m.content, 'id': m.tool_call_id or ''} | tojson }}[/RESULT]
    {%- elif m.role == 'assistant' %}
        {%- generation %}
            {%- if m.thinking %}[THINK]{{ m.thinking | trim }}[/THINK]{% endif %} {{ m.content | trim }}
            {%- if m.tool_calls %}[CALLS]{{ m.tool_calls | tojson }}{% endif %}<|close|>
        {%- endgeneration %}
    {%- endif %}
{%- endfor %}"""
SIMPLE = (
    "{% for m in messages %}<|open|>{{ m.role }}:{{ m.content }}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant:{% endif %}"
)
PLAIN_KEYS = {"model.model_config.seq_length": 600, "model.model_config.vocab_size": 264}


def chat_tokenizer(template=REWRITING, folder=None, has_bos=False):
    """As in a base model, its EOS is not the token that ends a turn."""
    tokenizer = ByteTokenizer().load()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|open|>", "<|close|>"]})
    tokenizer.chat_template = template
    if has_bos:
        tokenizer.bos_token = "<|open|>"
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<|open|> $A", special_tokens=[("<|open|>", tokenizer.bos_token_id)]
        )
    if folder:
        tokenizer.save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(name, arguments, **more):
    return {**more, "type": "function", "function": {"name": name, "arguments": arguments}}


def chat_recipe(records, source=REWRITING, template="chat", keys=None):
    chat_tokenizer(source, "tokenizer")
    tokenizer = {"pretrained_model_dir": "tokenizer"}
    handlers = [{"type": "AlpacaInstructDataHandler", "template": template, "tokenizer": tokenizer}] * bool(template)
    keys = PLAIN_KEYS | ({} if template else {"train_dataset.tokenizer": tokenizer}) | (keys or {})
    return small_recipe(".", records, keys, handlers)


def chat_dataset(*arguments, **options):
    return ready_job(chat_recipe(*arguments, **options)).datasets["train_dataset"]


def short(text):
    return text.replace("<|open|>", "«").replace("<|close|>", "»").replace("\\n", "")


def shown(records, *arguments, **options):
    """Return each row as `check` shows it, with « and » for the two tokens, and without line ends."""
    dataset = chat_dataset(records, *arguments, **options)
    return [short(dataset.show(row).strip()) for row in range(len(dataset))]


def taught(records, *arguments, **options):
    return [re.findall(r"\[\[(.*?)\]\](?!\])", row) for row in shown(records, *arguments, **options)]
