"""The workload of the image with 80 layers: fit a line to a table, and draw it."""

import io

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.linear_model import LinearRegression

table = pd.DataFrame({"x": np.arange(100.0), "y": 3 * np.arange(100.0) + 1})
slope = LinearRegression().fit(table[["x"]], table["y"]).coef_[0]
assert abs(slope - 3) < 1e-6, slope
figure = Figure()
figure.subplots().plot(table["x"], table["y"])
figure.savefig(io.BytesIO(), format="png")
print("drew a line")
