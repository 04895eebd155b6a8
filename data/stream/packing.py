"""Chooses the examples of a packed row. Ranks wait for the fullest row of a step, so every row should be full."""

_FULL_ENOUGH = 0.98
_MOST_WAITING = 4  # budgets of tokens that a lane decodes ahead in search of a better fit


def choose_row(sizes: list[int], passes: list[int], budget: int) -> list[int] | None:
    """Which of the waiting examples, oldest first, make the next row. None if another should be read before that.

    Examples of a later pass get only the room that earlier ones leave, or they would put off the end of an epoch.
    """
    waiting = sum(sizes)
    if waiting < _FULL_ENOUGH * budget:
        return None
    chosen, filled = [0], sizes[0]
    for number in sorted(set(passes)):
        offered = [index for index in range(1, len(sizes)) if passes[index] == number]
        places = fullest_row([filled, *(sizes[index] for index in offered)], budget)
        chosen += [offered[place - 1] for place in places[1:]]
        filled = sum(sizes[index] for index in chosen)
    return chosen if filled >= _FULL_ENOUGH * budget or waiting >= _MOST_WAITING * budget else None


def fullest_row(sizes: list[int], budget: int) -> list[int]:
    """The subset with the most tokens within the budget. It has the oldest example, so that none waits for ever.

    Of equally full rows it takes the one with the longest examples, since short ones fill gaps better later on.
    """
    room = budget - sizes[0]
    if room <= 0:
        return [0]
    candidates = sorted(range(1, len(sizes)), key=lambda index: sizes[index])
    # Bit n of reachable[k] says that some of the k shortest candidates add up to n tokens.
    reachable, within_room = [1], (1 << room + 1) - 1
    for index in candidates:
        reachable.append((reachable[-1] | reachable[-1] << sizes[index]) & within_room)
    chosen, wanted = [0], reachable.pop().bit_length() - 1
    for index, by_shorter in zip(reversed(candidates), reversed(reachable), strict=True):
        if sizes[index] <= wanted and by_shorter >> (wanted - sizes[index]) & 1:
            chosen.append(index)
            wanted -= sizes[index]
    return sorted(chosen)
