"""Triton's interpreter patches its language again at every call of a device function, which is a
quarter of its time. Within one launch, once for Triton's functions and once for ours will do."""


def patch_once_for_each_launch():
    from triton.runtime import interpreter

    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if (package := function.__module__.partition(".")[0]) not in done:
            done.add(package)
            return patch(function)

    def launch_afresh(*arguments, **options):
        done.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
