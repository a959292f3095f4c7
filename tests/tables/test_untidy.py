"""An untidy database gets from its file to the scores of its tidy twin, after one error."""

import pytest
from typed_helpers import classifier
from untidy import offer_of, tidy_shop, untidy, written

from pyg_node2grids import Forecast, from_tables, read_tables

pytest.importorskip('sqlalchemy')
pytestmark = pytest.mark.filterwarnings('error::UserWarning:pyg_node2grids')
CHURN = Forecast('customers', 'orders', '30D')


def auc_from_the_file(tables, path):
    tables, links = read_tables(written(tables, path))
    with pytest.raises(ValueError, match='time=') as error:
        from_tables(tables, links, y=CHURN)
    data = from_tables(tables, links, y=CHURN, time=offer_of(error.value))
    return classifier(epochs=8).fit(data).score(data)


@pytest.mark.parametrize('seed', range(4))
def test_it_scores_as_its_tidy_twin(seed, tmp_path):
    tables = tidy_shop(seed)
    tidy = auc_from_the_file(tables, tmp_path / 'tidy.db')
    assert tidy > 0.65
    assert auc_from_the_file(untidy(tables, seed), tmp_path / 'a.db') == pytest.approx(
        tidy, abs=0.02
    )


@pytest.mark.parametrize('seed', range(4, 6))
def test_coin_tosses_score_at_chance(seed, tmp_path):
    tables = untidy(tidy_shop(seed, has_signal=False), seed)
    assert auc_from_the_file(tables, tmp_path / 'a.db') == pytest.approx(0.5, abs=0.05)
