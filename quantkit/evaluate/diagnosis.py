"""This module reads a verdict for signs of a ruined model, or of data that the float model cannot use."""

from quantkit.core.events import warn
from quantkit.evaluate.fidelity import COLLAPSED_DB
from quantkit.evaluate.gates import NEXT_TO_NOTHING
from quantkit.report.verdict import Agreement, Check, Measure, Verdict
from quantkit.report.wording import agreement_text, answers_text

# A model is ruined if it changes most of its answers. Fewer answers than this may change by chance.
_MOST_PERCENT = 50
_FEWEST_ANSWERS = 5
# A detector is ruined if it loses most of many detections. Of a few, it must lose nearly all.
_MANY_DETECTIONS = 10
_FEWEST_DETECTIONS = 3
# mAP and mean IoU are means over classes, in which one rare class weighs much, so they fall further before it is ruin.
# So does the share of equal next tokens, where several are equally good; KL judges those.
_NEARLY_ALL_PERCENT = 20
# Below this agreement on fewer answers than this, chance could put a model on either side of ruin.
_DOUBTFUL_PERCENT = 75
ENOUGH_ANSWERS = 32
# Above this agreement, a lost slice is not one that the task needs.
_HARMLESS_PERCENT = 60
# At this many nats, perplexity is about half again as high as float's.
_RUINOUS_KL = 0.4
# Two different sentences in one voice lie about 9 dB apart.
_RUINOUS_MEL_DB = 6.0


def signs_of_ruin(check: Check) -> list[str]:
    """Return what makes a model useless, whatever the gates say."""
    signs: list[str] = []
    if check.parts:
        for name, own in check.parts.items():
            signs += [f"in {name}, {sign}" for sign in signs_of_ruin(own)]
        return signs
    agreement = check.agreement
    does_its_job = agreement is not None and (agreement.percent or 0) > _HARMLESS_PERCENT
    is_audio = agreement is not None and agreement.kind is Measure.AUDIO
    for output in check.outputs:
        name = output.name
        part = output.worst_slice
        if output.new_non_finite:
            signs.append(f"the output {name!r} has non-finite values that the float model's has not")
        elif is_audio:
            # A waveform that sounds the same may have any SQNR.
            continue
        elif output.sqnr_db is not None and output.sqnr_db < COLLAPSED_DB:
            signs.append(f"the output {name!r} is mostly noise ({output.sqnr_db:.1f} dB)")
        elif part and part.collapsed and (not does_its_job or name in check.without_agreement):
            loss = (
                f"index {part.index} along axis {part.axis} of the output {name!r} has "
                f"{part.sqnr_db:.1f} dB, though the whole has {output.sqnr_db:.1f}"
            )
            if part.is_essential:
                signs.append(loss)
            else:
                warn(f"COLLAPSED SLICE: {loss}. If it matters, `quantkit compare --layers` shows what to exclude.")
    for head in check.agreements:
        signs += _signs_in_agreement(head, check.samples, is_first_sign=not signs)
    for output in check.outputs:
        answers = output.answers
        if answers and answers.count >= _FEWEST_ANSWERS and answers.percent < _MOST_PERCENT:
            signs.append(f"its answers are not float's ({answers_text(output)})")
    return signs


def _signs_in_agreement(agreement: Agreement, samples: int, is_first_sign: bool) -> list[str]:
    """Return the sign of ruin in one head's agreement, if it shows one.

    A low percentage is mentioned only if `is_first_sign`, since it adds nothing to another sign.
    """
    # The comparison is negated so that a KL of NaN counts as ruin.
    if agreement.perplexity and not (agreement.kl or 0) <= _RUINOUS_KL:
        return [f"its next tokens are far from float's (KL {agreement.kl:.2f}, with {agreement.percent:.0f}% the same)"]
    if (agreement.mel_distance_db or 0) > _RUINOUS_MEL_DB:
        return [f"it does not sound like float ({agreement_text(agreement)})"]
    if agreement.kind is Measure.DETECTION:
        expected = agreement.float_detections or 0
        kept = agreement.quantized_detections or 0
        least_percent = _MOST_PERCENT if expected >= _MANY_DETECTIONS else _NEARLY_ALL_PERCENT
        has_enough = expected >= _FEWEST_DETECTIONS
        if has_enough and 100 * kept < least_percent * expected:
            return [f"the detector finds {kept} objects where the float model finds {expected}"]
    else:
        has_enough = (agreement.count or samples) >= _FEWEST_ANSWERS
    least_percent = _MOST_PERCENT if _is_share_of_answers(agreement) else _NEARLY_ALL_PERCENT
    if is_first_sign and has_enough and agreement.percent is not None and agreement.percent < least_percent:
        return [f"its answers are not float's ({agreement_text(agreement)})"]
    return []


def _is_share_of_answers(agreement: Agreement) -> bool:
    """Return whether the percentage counts unchanged answers, each of which has one right value."""
    return agreement.kind not in (Measure.DETECTION, Measure.MASKS, Measure.AUDIO) and agreement.perplexity is None


def is_ruin_in_doubt(check: Check) -> bool:
    """Return whether so many of so few answers changed that only more samples can tell if most of them do."""
    for head in check.agreements:
        if _is_share_of_answers(head) and _is_doubtful(head.percent, head.count or check.samples):
            return True
    return any(
        output.answers and _is_doubtful(output.answers.percent, output.answers.count) for output in check.outputs
    )


def _is_doubtful(percent: float | None, answers: int) -> bool:
    return percent is not None and percent < _DOUBTFUL_PERCENT and answers < ENOUGH_ANSWERS


def fault_of_the_data(verdict: Verdict) -> str | None:
    """Return advice if the float model itself fails on the samples, which no way of quantizing can mend."""
    check = verdict.check
    if any(output.float_non_finite for output in check.outputs):
        return "The float model puts out NaN or infinity on these samples. Mend them, or their preprocessing"
    advice = "Check the preprocessing (--html shows the samples as the model saw them)"
    if check.agreement and check.agreement.percent is None:
        return f"The float model finds nothing in these samples. {advice}"
    score = next(iter(verdict.accuracy.float.values()), None) if verdict.accuracy else None
    if score and score.percent < NEXT_TO_NOTHING:
        return f"The float model itself scores only {score.percent:.1f}. {advice}, the labels and --task"
    return None
