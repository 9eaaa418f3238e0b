"""The mechanisms that several families use, or that are published for plug-ins. What serves one family lies with it."""
