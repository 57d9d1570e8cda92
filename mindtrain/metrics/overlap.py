"""ROUGE and BLEU as percentages, with the libraries and settings behind the published figures for ADGEN."""

from mindtrain.data.tokenizers.pangu import segmenter
from mindtrain.metrics.base import AnswerMetric
from mindtrain.registry import register

_NAMES = ("rouge_1", "rouge_2", "rouge_l", "bleu_4")


@register("metric")
class ADGENMetric(AnswerMetric):
    """ROUGE is an F-measure over jieba's words. BLEU is over characters, for each answer by itself."""

    def score(self, answer: str, reference: str) -> dict[str, float]:
        # These take a second to import, and most recipes that name this metric never evaluate.
        from nltk.translate.bleu_score import SmoothingFunction, sentence_bleu
        from rouge_chinese import Rouge

        if not answer.strip():
            return dict.fromkeys(_NAMES, 0.0)
        (rouge,) = Rouge().get_scores(*(" ".join(segmenter().cut(text)) for text in (answer, reference)))
        bleu = sentence_bleu([list(reference)], list(answer), smoothing_function=SmoothingFunction().method3)
        values = (*(rouge[f"rouge-{kind}"]["f"] for kind in "12l"), bleu)
        return {name: 100.0 * value for name, value in zip(_NAMES, values)}
