"""The names of the files in a dataset's tokenizer folder."""

MODEL_FILES = {"huggingface": "tokenizer.json", "sentencepiece": "tokenizer.model", "tiktoken": "tokenizer.tiktoken"}
TIKTOKEN_SETTINGS = "tiktoken.json"  # the split pattern and the special tokens, which a rank file lacks
CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # some models have a second template, for chats with tools
