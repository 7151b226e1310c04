"""The `jaxgp` command. Its flags, config keys and files are public; these modules are not."""
