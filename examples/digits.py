"""Classify scikit-learn's 8x8 images of handwritten digits: python examples/digits.py"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tinygrad_mlp as tg
from tinygrad_mlp import nn, optim

x, y = load_digits(return_X_y=True)
x = x / 16  # pixel values range from 0 to 16

# The validation set controls early stopping. The test set is used once, for the final score.
x, x_test, y, y_test = train_test_split(x, y, test_size=0.25, stratify=y, random_state=0)
x, x_val, y, y_val = train_test_split(x, y, test_size=0.15, stratify=y, random_state=0)

tg.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))
optimizer = optim.Adam(model.parameters(), lr=3e-3)
history = tg.fit(
    model,
    nn.CrossEntropyLoss(),
    optimizer,
    x,
    y,
    epochs=300,
    batch_size=32,
    validation=(x_val, y_val),
    patience=20,
)
print(history)

model.eval()
with tg.no_grad():
    predicted = model(tg.tensor(x_test, dtype=tg.float32)).argmax(dim=1).numpy()
print(f"Accuracy on {len(y_test)} held-out rows: {(predicted == y_test).mean():.2%}")
