"""A release as a build.

The manifest holds the settings, and what each file was made from. A run merges its options into those (`variants`,
`keys`), opens the `source`, `decide`s what to keep, edit, make or refuse, and then carries that out (`build`), with
any `calibration` before and `figures` after. All other files of the `folder`, such as the `card`, are rendered from the
manifest alone.
"""
