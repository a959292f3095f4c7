"""A simulated shop: hundreds of orders a customer, and many columns that say nothing.

A customer's mood drifts, and falls when an order arrives damaged or late. The mood sets how often
they order. A taste that drifts too sets how many of their orders are toys.
"""

import numpy as np
import pandas as pd

START = pd.Timestamp('2020-01-01')
KINDS = ('toys', 'food', 'books', 'tools', 'clothes', 'garden')
STATUSES = ('fine', 'damaged', 'gift', 'reordered', 'collected', 'discounted')


def useless(rng: np.random.Generator, size: int, numbers: int, categories: int) -> dict:
    columns = {f'number {i}': rng.normal(size=size).astype(np.float32) for i in range(numbers)}
    for i in range(categories):
        columns[f'category {i}'] = pd.Categorical.from_codes(
            rng.integers(5, size=size), list('abcde')
        )
    return columns


def simulate(num_customers: int = 600, days: int = 730, seed: int = 0) -> dict[str, pd.DataFrame]:
    rng = np.random.default_rng(seed)
    products = pd.DataFrame({'kind': np.repeat(KINDS, 50), 'price': rng.lognormal(3, 1, 300)})
    products = products.assign(**useless(rng, 300, 5, 1))
    customers = pd.DataFrame(useless(rng, num_customers, 10, 2))
    habit = rng.normal(-0.9, 0.3, num_customers)
    mood, taste = np.zeros((2, num_customers))

    orders = []
    for day in range(days):
        buyers = np.flatnonzero(rng.random(num_customers) < np.exp(habit + mood))
        is_toy = rng.random(len(buyers)) < 1 / (1 + np.exp(2.5 - taste[buyers]))
        product = np.where(
            is_toy, rng.integers(50, size=len(buyers)), rng.integers(50, 300, len(buyers))
        )
        status = rng.choice(len(STATUSES), len(buyers), p=[0.5, 0.06, 0.11, 0.11, 0.11, 0.11])
        delay = rng.exponential(2, len(buyers))
        mood[buyers] += 0.045 - 0.45 * (status == 1) - 0.2 * (delay > 5)
        mood = 0.98 * mood + rng.normal(0, 0.02, num_customers)
        taste = 0.995 * taste + rng.normal(0, 0.12, num_customers)
        columns = {'customer': buyers, 'product': product, 'delay': delay}
        columns['status'] = np.array(STATUSES)[status]
        columns['placed'] = START + pd.to_timedelta(day + rng.random(len(buyers)), 'D')
        orders.append(pd.DataFrame(columns))
    table = pd.concat(orders, ignore_index=True)
    table = table.assign(**useless(rng, len(table), 20, 3))
    return {'customers': customers, 'products': products, 'orders': table}
