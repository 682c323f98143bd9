def llvm_is_faster(problem, x, active):
    return True
