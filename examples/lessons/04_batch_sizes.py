"""Online, mini-batch and full-batch training. At the same learning rate, smaller batches take more
steps per epoch, so the loss falls sooner; their gradients are noisier, so it keeps fluctuating.
"""

import matplotlib.pyplot as plt
import numpy as np

import tinygrad_mlp as tg
from tinygrad_mlp import learn, nn, optim

rng = np.random.default_rng(0)
x = rng.uniform(-2, 2, (256, 1))
y = np.sin(2 * x) + rng.normal(0, 0.1, x.shape)

histories = {}
print("training      loss after 5 epochs  after 200")
for name, batch_size in {"online": 1, "batches of 16": 16, "full batch": None}.items():
    tg.manual_seed(0)
    model = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    history = histories[name] = tg.fit(
        model, nn.MSELoss(), optimizer, x, y, epochs=200, batch_size=batch_size
    )
    print(f"{name:13} {history.train_loss[4]:19.3f} {history.train_loss[-1]:10.3f}")

learn.plot_learning_curves(histories).set_title("One learning rate, three batch sizes")
plt.savefig("batch_sizes.png")
print("Saved batch_sizes.png")
