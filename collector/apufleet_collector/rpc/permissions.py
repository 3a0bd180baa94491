"""Which roles may make each gRPC call. A call that is not here is refused."""

Roles = frozenset[str]

# No token is needed.
ANYONE: Roles = frozenset({"anyone"})
ADMINS: Roles = frozenset({"admin"})
SUBMITTERS = ADMINS | {"submitter"}
VIEWERS = SUBMITTERS | {"viewer"}


def _service(name: str, by_roles: dict[Roles, str]) -> dict[str, Roles]:
    return {f"/{name}/{each}": roles for roles, names in by_roles.items() for each in names.split()}


RULES = {
    **_service(
        "apufleet.v1.FleetService",
        {
            VIEWERS: """
                ListHosts GetHost ListChecks GetJob ListJobs WatchJobs ListEvents ListKnownIssues
                ListSchedules ListQuarantines ListFindings GetFinding ListSeries Compare ListStacks
                ListResults GetStatus
            """,
            SUBMITTERS: "SubmitJobs CancelJob RunSchedule AcknowledgeFinding",
            ADMINS: """
                CreateKnownIssue DeleteKnownIssue CordonHosts ApplySchedules PauseSchedule
                DeleteSchedule ClearQuarantine AcceptFinding CreateToken ListTokens RevokeToken
                ReadmitHost RenameHost LabelHosts DeleteHost ListChanges TestReceivers
            """,
        },
    ),
    **_service(
        "apufleet.v1.AgentService", {frozenset({"agent"}): "Connect", frozenset({"join"}): "Enroll"}
    ),
    **_service("grpc.health.v1.Health", {ANYONE: "Check", VIEWERS: "List Watch"}),
    **_service("grpc.reflection.v1alpha.ServerReflection", {VIEWERS: "ServerReflectionInfo"}),
}
