"""What paging changes in other people's code and in the process. `catalog` lists it."""
