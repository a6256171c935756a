import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from fcil_learning.rounds import pseudo, sgd


@pytest.mark.parametrize("proximal", [0, 0.3])
def test_sgd_agrees_with_autograd(proximal):
    rng = np.random.default_rng(1)
    data = pseudo.TrainingSet(rng.normal(size=(23, 6)), np.arange(23) % 2, rng.normal(size=(4, 6)))
    start = rng.normal(size=(4, 6)), rng.normal(size=4)
    steps = sgd.SgdRecipe(epochs=3, batch=8, rate=0.1, decay=0.01, seed=5, proximal=proximal)
    parameters = [torch.tensor(array, requires_grad=True) for array in start]
    optimizer = torch.optim.SGD(parameters, steps.rate, weight_decay=steps.decay)
    order = np.random.default_rng(steps.seed)
    for _ in range(steps.epochs):
        for batch in torch.tensor(order.permutation(len(data))).split(steps.batch):
            x, y = map(torch.tensor, data.batch(batch.numpy()))
            pull = sum(
                ((p - torch.tensor(s)) ** 2).sum() for p, s in zip(parameters, start, strict=True)
            )
            optimizer.zero_grad()
            (cross_entropy(x @ parameters[0].T + parameters[1], y) + proximal / 2 * pull).backward()
            optimizer.step()
    for ours, theirs in zip(sgd.train(*start, data, steps), parameters, strict=True):
        assert ours == pytest.approx(theirs.detach().numpy())
