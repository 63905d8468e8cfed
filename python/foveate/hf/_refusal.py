"""The error for a model that Foveate cannot run."""


def refusal(owner: type, cause: str, remedy: str = 'use "sdpa" or "eager"') -> NotImplementedError:
    return NotImplementedError(
        f'{owner.__name__} cannot use attn_implementation="foveate", because {cause}: {remedy}'
    )
