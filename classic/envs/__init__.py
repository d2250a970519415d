"""gymnasium environments as the algorithms see them: flat features in, plain actions out."""
