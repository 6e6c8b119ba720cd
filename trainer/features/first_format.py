"""The first format of models, which did not name their features."""

import numpy as np

from trainer.features.inputs import Floats, feature_set

NAMES = tuple(
    """
    request unit_size largest_use.similar_1 last_use.similar_1 median_use.similar_3 largest_use.similar_5
    high_use.similar_3 use_before_last.similar_2 last_use.user last_use.user_and_cpus last_use.user_and_request
    last_use.family last_use.exact_name last_use.family_and_request median_use.user median_use.user_and_cpus
    median_use.user_and_request median_use.family median_use.exact_name median_use.family_and_request
    largest_use.user largest_use.user_and_cpus largest_use.user_and_request largest_use.family
    largest_use.exact_name largest_use.family_and_request largest_use_in_two_months.user
    largest_use_in_two_months.family largest_use_in_two_months.user_and_request largest_share_used.user
    last_share_used.user largest_share_used_in_two_months.user largest_share_used_in_two_months.family
    margin_in_upper_ranges.similar_1 margin_in_standard_errors.similar_1 share_fitted.user
    share_fitted.user_and_cpus share_fitted.user_and_request share_fitted.family share_fitted.exact_name
    share_fitted.family_and_request upper_range_of_use.similar_2 range_of_use.similar_2 run_count.similar_1
    run_count.user run_count.user_and_cpus run_count.user_and_request run_count.family run_count.exact_name
    run_count.family_and_request range_of_use.user range_of_use.user_and_cpus range_of_use.user_and_request
    range_of_use.family range_of_use.exact_name range_of_use.family_and_request last_end.user last_end.user_and_cpus
    last_end.user_and_request last_end.family last_end.exact_name last_end.family_and_request mean_share_used.user
    mean_share_used.user_and_cpus mean_share_used.user_and_request mean_share_used.family mean_share_used.exact_name
    mean_share_used.family_and_request usual_share_of_this_request.user usual_share_of_this_request.family
    share_failed.user share_failed.family share_failed.family_and_request last_failed.user last_failed.family
    last_failed.family_and_request last_request.user last_request.family memory_requested time_requested
    cpus_requested memory_requested_per_cpu
    """.split()
)
# Decisions of that time kept no margins in their inputs.
WIDTH = 194


def with_margins(inputs: Floats) -> Floats:
    """Completes a row of such a decision's inputs."""
    largest, upper_range, whole_range, runs = (
        feature_set(NAMES).value(inputs, name)
        for name in (
            "largest_use.similar_1",
            "upper_range_of_use.similar_2",
            "range_of_use.similar_2",
            "run_count.similar_1",
        )
    )
    return np.append(inputs, [largest, upper_range + 0.02, largest, (whole_range + 0.02) / np.sqrt(runs + 0.5)])
