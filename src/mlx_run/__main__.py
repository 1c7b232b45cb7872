"""`python -m mlx_run` is `mlx-run`."""

from mlx_run.app.cli import main

if __name__ == "__main__":
    main()
