"""Training code shared by PyTorch and tinygrad_mlp. `library` is either package."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..jobs import MOMENTUM, Job, Layers
from . import Trainer, make_python_loop


class TrainingSetup:
    """A job's model, loss and optimizer."""

    def __init__(self, library: ModuleType, job: Job, **optimizer_options: bool) -> None:
        self.library, self.job, nn = library, job, library.nn
        activation_classes = {
            "tanh": nn.Tanh,
            "relu": nn.ReLU,
            "sigmoid": nn.Sigmoid,
            "gelu": nn.GELU,
        }
        modules, self.linears = [], []
        for weight, bias in job.make_initial_layers():
            if modules:
                modules.append(activation_classes[job.activation]())
                if job.dropout:
                    modules.append(nn.Dropout(job.dropout))
            linear = nn.Linear(*weight.T.shape, dtype=getattr(library, job.dtype))
            with library.no_grad():
                linear.weight.copy_(library.from_numpy(weight))
                linear.bias.copy_(library.from_numpy(bias))
            modules.append(linear)
            self.linears.append(linear)
        self.model = nn.Sequential(*modules)
        self.loss_fn = nn.MSELoss() if job.loss == "mse" else nn.CrossEntropyLoss()
        if job.optimizer == "sgd":
            optimizer_options |= {"momentum": MOMENTUM}
        name = {"sgd": "SGD", "adam": "Adam", "rprop": "Rprop"}[job.optimizer]
        make_optimizer = getattr(library.optim, name)
        self.optimizer = make_optimizer(
            self.model.parameters(), job.learning_rate, **optimizer_options
        )

    def get_layers(self) -> Layers:
        return [
            (linear.weight.detach().numpy(), linear.bias.detach().numpy())
            for linear in self.linears
        ]

    def build_step_trainer(
        self,
        wrap_loss: Callable = lambda function: function,
        wrap_step: Callable = lambda function: function,
    ) -> Trainer:
        """Build a per-step training loop. `wrap_loss` or `wrap_step` applies a compiler."""
        model, loss_fn, optimizer = self.model, self.loss_fn, self.optimizer

        def compute_loss(x: Any, y: Any) -> Any:
            return loss_fn(model(x), y)

        compute_loss = wrap_loss(compute_loss)
        compute_validation_loss = wrap_step(compute_loss)

        @wrap_step
        def step(x: Any, y: Any) -> Any:
            optimizer.zero_grad()
            loss = compute_loss(x, y)
            loss.backward()
            optimizer.step()
            return loss

        def validate(x: Any, y: Any) -> None:
            model.eval()
            with self.library.no_grad():
                compute_validation_loss(x, y)
            model.train()

        return Trainer(
            make_python_loop(self.job, step, validate, self.library.from_numpy), self.get_layers
        )

    def build_predictor(self, wrap_model: Callable = lambda model: model) -> Callable[[int], Any]:
        """Return a function that predicts the first row repeatedly and returns the last output."""
        model, row = wrap_model(self.model.eval()), self.library.from_numpy(self.job.data[0][:1])

        def predict(repeat_count: int) -> Any:
            with self.library.no_grad():
                for _ in range(repeat_count):
                    out = model(row)
            return out.numpy()

        return predict
