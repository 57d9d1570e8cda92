"""The text of the progress bar."""

from tqdm import tqdm
from tqdm.utils import disp_trim

from mindtrain.progress import Steps

_WIDEST_BAR, _NARROWEST_BAR, _ROOM_FOR_FIGURES = 40, 5, 70


def bar_text(steps: Steps | None, doing: str, columns: int, is_ascii: bool = False) -> str:
    """`doing` takes the place of the rates. The text is cut to fit, because a line that wraps cannot be drawn again."""
    if steps is None:
        return disp_trim(doing[:1].upper() + doing[1:], columns - 1)
    figures = {
        "loss {:.4g}": steps.loss,
        "{} left": None if steps.seconds_left is None else tqdm.format_interval(steps.seconds_left),
        "{:,.0f} tokens/s": None if doing else steps.tokens_per_second,
        "MFU {:.1%}": None if doing else steps.mfu,
        "{}": doing or None,
    }
    postfix = ", ".join(form.format(value) for form, value in figures.items() if value is not None)
    # The bar keeps one width as the figures change, unless they need its room.
    room = max(_ROOM_FOR_FIGURES, len(f"100%|| {steps.total}/{steps.total}, {postfix} "))
    width = min(_WIDEST_BAR, columns - room)
    bar = f"|{{bar:{width}}}|" if width >= _NARROWEST_BAR else ""
    form = f"{{percentage:3.0f}}%{bar} {{n}}/{{total}}{{postfix}}"
    text = tqdm.format_meter(steps.step, steps.total, 0, ascii=is_ascii, postfix=postfix, bar_format=form)
    return disp_trim(text, columns - 1)
