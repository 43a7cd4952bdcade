"""Says what each form of an optimizer is, and builds the `Trainer` that runs it.

A form is an optimizer's name, after a word for who runs it:

| form | is |
|---|---|
| "adam", "muon", ... | optax's, with dense gradients |
| "lazy adam", ... | the same under `kj.lazy`, which updates only the rows that a batch looks up |
| "keras adagrad" | Keras's, through `fit` |
| "pytorch adagrad", "pytorch adam" | PyTorch's, with sparse gradients |
| "kfac" | this library's, with row-sparse gradients if there are tables |
"""

import importlib.util

from benchmarks.errors import InputError
from benchmarks.suite.optimizers import LABELS
from benchmarks.suite.runner import Runner, Trainer
from benchmarks.suite.task import Task

_LIBRARIES = {"keras": "keras", "pytorch": "torch"}  # by the form's first word, the package that it needs
_WORDS = LABELS | {"keras": "Keras", "pytorch": "PyTorch"}


def optimizer_of(form: str) -> str:
    """Returns the form's optimizer, a key of `optimizers.LABELS`: "adam" for "lazy adam"."""
    return form.split()[-1]


def label(form: str) -> str:
    """Returns the form as a report spells it: "lazy Adam" for "lazy adam"."""
    if form == "pytorch adam":
        return "PyTorch SparseAdam"
    return " ".join(_WORDS.get(word, word) for word in form.split())


def is_ours(form: str) -> bool:
    """Returns whether a baseline needs this project. The others are the outside peers."""
    return form.startswith("lazy ") or form == "soap"


def tuned_as(form: str) -> str:
    """Returns the form whose search finds the setting of `form`: itself, or else the lazy one.

    Keras's and PyTorch's optimizers take the steps that optax's take under `kj.lazy`, but for their epsilons.
    """
    return f"lazy {optimizer_of(form)}" if form.split()[0] in _LIBRARIES else form


def runner(task: Task, form: str) -> Runner:
    """Returns the runner of a form that is not another library's."""
    sparse = task.has_tables if form == "kfac" else form.startswith("lazy ")
    return Runner(task, optimizer_of(form), sparse=sparse)


def check_installed(task: Task) -> None:
    """Raises `InputError` if one of the task's baselines needs a library that is missing."""
    for form in task.baselines:
        package = _LIBRARIES.get(form.split()[0])
        if package and not importlib.util.find_spec(package):
            raise InputError(
                f'{task.name} races {label(form)}: run `pip install -e ".[peers]"` for {package}.'
            )


def trainer(task: Task, form: str) -> Trainer:
    """Returns the trainer of any form."""
    if form.startswith("keras "):
        from benchmarks.suite.peers.keras_fit import KerasFit

        return KerasFit(task, optimizer_of(form))
    if form.startswith("pytorch "):
        from benchmarks.suite.peers.pytorch import PyTorch

        return PyTorch(task, optimizer_of(form))
    return runner(task, form)
