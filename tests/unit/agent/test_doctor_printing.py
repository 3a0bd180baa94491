from apufleet.v1.doctor_pb2 import Diagnosis
from apufleet_agent.doctor.printing import print_diagnosis


def test_a_shared_problem_is_told_once_and_all_are_named_at_the_end(capsys):
    def runtime(name, evidence):
        finding = {"id": "old-rocm", "severity": "VERDICT_FAIL", "evidence": evidence}
        return {"name": name, "device": "gpu", "findings": [finding]}

    diagnosis = Diagnosis(
        verdict="VERDICT_FAIL",
        host={"findings": [{"id": "power-profile", "severity": "VERDICT_WARN"}]},
        runtimes=[runtime("a", "ROCm 6.4"), runtime("b", "ROCm 6.4"), runtime("c", "ROCm 7.0")],
    )
    print_diagnosis(diagnosis, ["advice"])
    text = capsys.readouterr().out
    assert [text.count(each) for each in ("ROCm 6.4", "old-rocm, as above", "ROCm 7.0")] == [1] * 3
    assert text.endswith("advice\n\nfail  old-rocm\nwarn  power-profile\nFAIL: 4 problems\n")
    print_diagnosis(diagnosis, verbose=True)
    assert capsys.readouterr().out.count("ROCm 6.4") == 2
