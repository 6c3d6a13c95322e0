from support import run_python


def test_the_package_imports_no_adapter_and_no_library():
    modules = run_python("import sys, torch_mydev; print(*sys.modules)").stdout.split()
    libraries = {"accelerate", "lightning", "peft", "safetensors", "torchvision", "transformers"}
    assert "torch_mydev" in modules
    assert not {"torch_mydev.libraries", *libraries} & set(modules)
