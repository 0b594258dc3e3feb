"""What is guessed, and when guessing stops."""

import random

from torch_cpuops.runtime.drafts import LONGEST_DRAFT, Drafter
from torch_cpuops.runtime.pace import paying_chance

ALONE = paying_chance(1, has_states=False)


def rows_and_steps(prompt, answer, chance=ALONE):
    drafter, rows, steps, said = Drafter(prompt), 0, 0, 0
    while said < len(answer):
        draft = drafter.draft(chance)
        rows, steps = rows + 1 + len(draft), steps + 1
        for guess, token in zip([*draft, None], answer[said:], strict=False):
            drafter.add(token)
            said += 1
            if guess != token:
                break
    return rows, steps


def test_a_copy_takes_few_steps():
    prompt = random.Random(0).sample(range(200_000), 300)
    rows, steps = rows_and_steps(prompt, [*prompt[20:150], 7, *prompt[151:280]])
    assert steps < 40 and rows < 300


def test_a_loop_is_drafted_past_the_texts_end():
    drafter = Drafter([])
    for token in [1, 2, 3] * 30:
        drafter.add(token)
    assert drafter.draft(ALONE) == ([1, 2, 3] * 9)[:LONGEST_DRAFT]


def test_it_backs_off_where_guesses_miss():
    tokens = random.Random(0).choices(
        range(20), k=2000
    )  # Every pair recurs, and foretells nothing.
    rows, steps = rows_and_steps(tokens[:1000], tokens[1000:])
    assert rows - steps < 30


def test_a_crowd_and_a_state_ask_for_better_chances():
    assert ALONE < paying_chance(1, has_states=True) < paying_chance(8, has_states=True) < 1
    assert paying_chance(8, has_states=False) > ALONE
