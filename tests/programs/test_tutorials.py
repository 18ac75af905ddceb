"""Snippets in the style of common tutorials print the same output as under PyTorch."""

import re

import pytest

import tinygrad_mlp as tg

SNIPPETS = {
    "a new optimizer": """
model = nn.Linear(2, 1)
print(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).state_dict()["state"])
print(torch.optim.Adam(model.parameters()).state_dict())
print(list(torch.optim.Adam(model.parameters()).param_groups[0]))
print(model.load_state_dict({"other": torch.ones(1)}, strict=False))
""",
    "lazy layers": """
net = nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(1, bias=False))
optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
print(net)
for _ in range(12):
    optimizer.zero_grad()
    (loss := net(torch.randn(5, 3)).square().mean()).backward()
    optimizer.step()
print(net, loss, net[0].weight)
""",
    "word vectors": """
words = nn.Embedding(5, 3, sparse=True)
optimizer = torch.optim.SGD(words.parameters(), lr=0.5)
nn.CosineSimilarity(dim=0)(*words(torch.tensor([1, 3]))).backward()
optimizer.step()
print(words, words.weight)
""",
    "following the graph": """
loss = nn.MSELoss()(nn.Linear(2, 2)(torch.ones(1, 2)), torch.ones(1, 2))
print(loss.grad_fn, loss.grad_fn.next_functions[0][0])
print(loss.grad_fn.next_functions[0][0].next_functions[0][0])
""",
    "printed rates": """
for kind, settings in (("LinearLR", ()), ("CosineAnnealingLR", (5,))):
    optimizer = torch.optim.SGD([torch.ones(1)], lr=0.1)
    scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, *settings)
    for _ in range(5):
        optimizer.step()
        scheduler.step()
        print(scheduler.get_last_lr())
""",
    "plotting inputs that require grad": """
x = torch.linspace(0, 1, 3, requires_grad=True)
with torch.no_grad():
    print(x.numpy(), x.__array__(), x[1:].cpu().numpy())
""",
    "buckets": """
print(torch.bucketize(torch.tensor([70.0, 73, 77, 81]), torch.tensor([73, 76, 79]), right=True))
print(torch.searchsorted(torch.rand(2, 5).cumsum(1), torch.rand(2, 3) * 3, side="right"))
""",
}


@pytest.mark.parametrize("name", SNIPPETS)
def test_snippet_output_matches_pytorch(torch, name, capsys):
    printed = []
    for library in (torch, tg):
        library.manual_seed(0)
        exec(SNIPPETS[name], {"torch": library, "nn": library.nn})
        printed.append(re.sub("0x[0-9a-f]+", "", capsys.readouterr().out))
    assert printed[1] == printed[0]


def test_compiled_fit_requires_initialized_lazy_layer():
    model, x = tg.nn.Sequential(tg.nn.LazyLinear(1)), tg.randn(8, 3)
    fit_arguments = model, tg.nn.MSELoss(), tg.optim.Adam(model.parameters(), 0.1), x, x[:, :1]
    with pytest.raises(tg.TraceError, match="Call the model on a batch first"):
        tg.fit(*fit_arguments, epochs=1, compile=True)
    model(x)
    tg.fit(*fit_arguments, epochs=200, compile=True)
    assert model[0].weight[0].tolist() == pytest.approx([1, 0, 0], abs=0.01)


def test_required_hyperparameter_must_be_passed():
    with pytest.raises(ValueError, match="no default for lr"):
        tg.optim.Optimizer([tg.ones(1)], {"lr": tg.optim.optimizer.required})
