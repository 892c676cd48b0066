"""Restores a checkpoint into a template, in three steps.

1. *Match* walks the template once, and changes nothing. It gives a plan: a tree of `Part`s, one for
   each node. Each part knows what it will become, which saved names it uses, and its `Finding`s.
2. *Check* builds the report from the findings, and raises if a strict restore does not fit.
3. *Fill* reads every tensor in one transfer. Then modules and optimizers run their own loading
   code, and the plan's tree puts the result together.

A template's containers say what must be there. But an object's state, a dict that starts empty and
a list of plain values may have grown, so there the saved structure counts, and the template only
lends its types. `saved_parts` matches those.

    api               `restore` and `load_into`, which run the steps
    saved             the checkpoint, by the names that a template asks for
    parts             the plan's classes
    matching          step 1, with `saved_parts`, `fitting`, `torch_modules` and `torch_optimizers`
    report            step 2
    filling           step 3, with `torch_loading` and `in_place`
"""
