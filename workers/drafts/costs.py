"""What steps and drafts cost. The unit is the time that one row's arithmetic is first assumed to take.

At first a step costs its rows plus `Backend.free_rows`, which stands for reading the weights. Timings then correct
that. Only ratios of neighbouring timings are used, so the machine's load and the length of the contexts cancel out.
"""

from itertools import accumulate

MAX_SLOWDOWN = 1.5  # the most that a stream may be slowed by the drafts of other streams in its step
MIN_LEARNING_RATE = 0.05
MAX_SURPRISE = 1.3  # A timing counts as no further than this factor from its estimate, since it may be a hiccup.
# How far, in each step without a draft model's pass, an estimate moves back to what it was at first. Otherwise one that
# is too high would stop the drafts that could correct it.
FORGETTING_RATE = 0.002


class StepCosts:
    """The cost of a decode step, by its rows."""

    def __init__(self, free_rows: float, max_rows: int) -> None:
        self.free_rows = free_rows
        self.max_rows = max_rows  # the most that can get logits
        self.unit_seconds = 0.0  # in the latest decode step; 0 before the first
        self._row_costs = [1.0] * max_rows  # what the first row adds to a step, what the second adds, and so on
        self._totals = list(accumulate(self._row_costs, initial=0.0))
        self._last_step = 0, 0, 0.0  # its streams, rows and seconds
        self._comparisons = 0

    def step_cost(self, rows: int) -> float:
        return self.free_rows + self._totals[rows]

    def row_cost(self, rows: int, added_rows: int = 1) -> float:
        """Return the mean cost of each row that is added to a step of `rows`."""
        end = min(rows + added_rows, self.max_rows)
        start = min(rows, end - 1)
        return (self._totals[end] - self._totals[start]) / (end - start)

    def record(self, streams: int, rows: int, seconds: float) -> None:
        """Learn from a decode step, by comparing it with the one before if that had as many streams."""
        last_streams, last_rows, last_seconds = self._last_step
        self._last_step = streams, rows, seconds
        if streams == last_streams and rows != last_rows:
            (few_rows, few_seconds), (many_rows, many_seconds) = sorted([(rows, seconds), (last_rows, last_seconds)])
            estimate = self.step_cost(many_rows)
            measured = _without_surprise(self.step_cost(few_rows) * many_seconds / few_seconds, estimate)
            self._comparisons += 1
            change = (measured - estimate) * _learning_rate(self._comparisons) / (many_rows - few_rows)
            costs = self._row_costs
            costs[few_rows:many_rows] = [max(0.0, cost + change) for cost in costs[few_rows:many_rows]]
            self._totals = list(accumulate(costs, initial=0.0))
        self.unit_seconds = seconds / self.step_cost(rows)

    def forget_a_little(self) -> None:
        self._row_costs = [cost + (1 - cost) * FORGETTING_RATE for cost in self._row_costs]
        self._totals = list(accumulate(self._row_costs, initial=0.0))


class PassCosts:
    """The cost of a draft model's passes.

    `weight_share` is the bytes that it reads for a token, and `arithmetic_share` the weights in its layers that a token
    is multiplied by. Both are shares of what the model itself has.
    """

    def __init__(self, steps: StepCosts, weight_share: float, arithmetic_share: float) -> None:
        self.catch_up_token_cost = arithmetic_share  # of a token that it computes among many, with no logits
        self._steps = steps
        self._first_share = weight_share
        self._share = weight_share  # of a step with as many rows
        self._timings = 0

    def pass_cost(self, streams: int) -> float:
        """Return the cost of drafting one more token for each of these streams."""
        return self._share * self._steps.step_cost(streams)

    def record(self, streams: int, seconds: float) -> None:
        if self._steps.unit_seconds:
            measured = seconds / self._steps.unit_seconds / self._steps.step_cost(streams)
            self._timings += 1
            self._share += (_without_surprise(measured, self._share) - self._share) * _learning_rate(self._timings)

    def forget_a_little(self) -> None:
        self._share += (self._first_share - self._share) * FORGETTING_RATE


def spare_cost(plain_cost: float, fewest_draft_tokens: int) -> float:
    """Return how much drafts may add to a step, before they slow the stream with the shortest by `MAX_SLOWDOWN`."""
    return plain_cost * (MAX_SLOWDOWN * (1 + fewest_draft_tokens) - 1)


def _without_surprise(measured: float, estimate: float) -> float:
    return min(max(measured, estimate / MAX_SURPRISE), estimate * MAX_SURPRISE)


def _learning_rate(count: int) -> float:
    """Return the weight of the `count`th measurement. The first few count most."""
    return max(MIN_LEARNING_RATE, 3 / (count + 5))
