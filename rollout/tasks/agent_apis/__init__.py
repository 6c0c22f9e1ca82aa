"""The HTTP APIs through which an agent calls the model.

server.py            finds a call's episode and API, and warns of the fields that nobody read
chat_completions.py  OpenAI's chat completions    each turns its JSON into a `Call`,
responses.py         OpenAI's Responses API       and an `Answer` into its JSON
anthropic.py         Anthropic's Messages API
forms.py             `Call` and `Answer`, which are all that an episode sees
fields.py            reads a JSON body, and remembers which fields were read
unused.py            words the warnings about the others
"""
