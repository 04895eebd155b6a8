"""Chat templates for language models that have never seen a picture. They are exported, so inference matches."""

import json

from .settings import PlainTemplate


def with_media(template: str, image: str, video: str) -> str:
    """Let a template that expects plain strings take typed parts."""
    return (
        "{%- set all = namespace(messages=[]) -%}"
        "{%- for message in messages -%}"
        "{%- set one = namespace(text=message.content if message.content is string else '') -%}"
        "{%- for part in ([] if message.content is string else message.content) -%}"
        f"{{%- set token = {_quote(video)} if part.type == 'video' else {_quote(image)} -%}}"
        "{%- set one.text = one.text + (part.text if part.type == 'text' else token) -%}"
        "{%- endfor -%}"
        "{%- set all.messages = all.messages + [dict(message, content=one.text)] -%}"
        "{%- endfor -%}"
        "{%- set messages = all.messages %}"
    ) + template


def plain_template(settings: PlainTemplate, image: str, video: str) -> str:
    user, assistant = (_quote(f"{settings.turn_start}{role}:") for role in settings.roles)
    end = _quote(settings.turn_end)
    turns = (
        "{%- for message in messages -%}"
        f"{{%- if message.role == 'system' -%}}{{{{ message.content + {end} }}}}"
        f"{{%- elif message.role == 'user' -%}}{{{{ {user} + ' ' + message.content + {end} }}}}"
        f"{{%- else -%}}{{{{ {assistant} + ' ' + message.content + {end} + eos_token }}}}{{%- endif -%}}"
        "{%- endfor -%}"
        f"{{%- if add_generation_prompt -%}}{{{{ {assistant} }}}}{{%- endif -%}}"
    )
    return with_media(turns, *(settings.media_start + token + settings.media_end for token in (image, video)))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
