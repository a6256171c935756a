"""What a simulation prints."""

from fcil_fleet.reporting import summary
from fcil_fleet.reporting.class_scores import print_class_scores
from fcil_fleet.simulation.results import ACCURACY_FIGURES, SimulationResult
from fcil_proto.commands.display import print_table, printable

_WEAKEST_CLASSES = 5


def print_runs(runs: list[SimulationResult]) -> None:
    first = runs[0]
    setting = f"{first.dataset}, {first.scenario}, {first.devices} devices, {first.extractor}"
    print(printable(setting))
    print(printable(f"Conditions: {summary.conditions_text(runs)}."))
    if len(runs) == 1:
        print_table(*summary.task_table(first))
        _print_weakest_classes(first)
    print()
    print_table(*summary.cost_table(runs))
    for note in summary.cost_notes(runs):
        print(note)
    if (sites := summary.site_table(runs)).rows:
        print()
        print_table(*sites)
        print(summary.SITES_NOTE)
    print()
    rows = [
        [run.title, run.seed, *(f"{getattr(run, key):.2f}" for key in ACCURACY_FIGURES)]
        for run in runs
    ]
    for title, seeds, figures in summary.reference_rows(runs):
        means = (f"{figures[key]['mean']:.2f}" for key in ACCURACY_FIGURES)
        rows.append([title, "all" if seeds > 1 else first.seed, *means])
    print_table(["Method", "Seed", "Average", "Final", "Forgetting"], rows)
    if notes := summary.notes(runs):
        print("", *map(printable, notes), sep="\n")


def _print_weakest_classes(run: SimulationResult) -> None:
    scores = summary.learned_class_scores([run])
    if weakest := [score for score in scores[:_WEAKEST_CLASSES] if score.taken_for]:
        print("\nThe weakest classes after the last task:")
        print_class_scores(weakest)
