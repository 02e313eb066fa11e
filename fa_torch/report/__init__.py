"""Draws plots and tables as a page and in TensorBoard. It knows neither tasks nor studies."""
