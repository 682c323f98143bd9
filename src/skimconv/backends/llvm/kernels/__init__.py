"""The kernels. They neither allocate nor choose: their launchers, one level up, do."""
