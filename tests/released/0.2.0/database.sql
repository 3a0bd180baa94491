BEGIN TRANSACTION;
CREATE TABLE apufleet_schema (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT apufleet_schema_pkc PRIMARY KEY (version_num)
);
INSERT INTO "apufleet_schema" VALUES('0007');
CREATE TABLE attempts (
	id INTEGER NOT NULL, 
	job_id INTEGER NOT NULL, 
	number BIGINT NOT NULL, 
	host_id INTEGER NOT NULL, 
	outcome TEXT, 
	reason TEXT NOT NULL, 
	accepted BOOLEAN NOT NULL, 
	reported BOOLEAN NOT NULL, 
	superseded BOOLEAN NOT NULL, 
	started_at DATETIME NOT NULL, 
	due_at DATETIME NOT NULL, 
	ended_at DATETIME, 
	seconds DOUBLE, 
	fingerprint_id INTEGER, 
	environments JSON, 
	kernel_events JSON, 
	host_state TEXT, 
	harm JSON, 
	telemetry BLOB, software JSON, 
	CONSTRAINT attempts_pk PRIMARY KEY (id), 
	CONSTRAINT attempts_fingerprint_id_fk FOREIGN KEY(fingerprint_id) REFERENCES fingerprints (id), 
	CONSTRAINT attempts_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id), 
	CONSTRAINT attempts_job_id_fk FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE, 
	CONSTRAINT attempts_job_id_number_key UNIQUE (job_id, number)
);
INSERT INTO "attempts" VALUES(1,1,1,1,'completed','',1,1,0,'2030-01-01 00:00:01.000000','2030-01-01 01:05:01.000000','2030-01-01 00:00:01.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(2,2,1,1,'completed','',1,1,0,'2030-01-01 00:00:02.000000','2030-01-01 01:05:02.000000','2030-01-01 00:00:02.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(3,3,1,1,'completed','',1,1,0,'2030-01-01 00:00:03.000000','2030-01-01 01:05:03.000000','2030-01-01 00:00:03.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(4,4,1,1,'completed','',1,1,0,'2030-01-01 00:00:04.000000','2030-01-01 01:05:04.000000','2030-01-01 00:00:04.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(5,5,1,1,'completed','',1,1,0,'2030-01-01 00:00:05.000000','2030-01-01 01:05:05.000000','2030-01-01 00:00:05.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(6,6,1,1,'completed','',1,1,0,'2030-01-01 00:00:06.000000','2030-01-01 01:05:06.000000','2030-01-01 00:00:06.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(7,7,1,1,'completed','',1,1,0,'2030-01-01 00:00:07.000000','2030-01-01 01:05:07.000000','2030-01-01 00:00:07.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(8,8,1,1,'completed','',1,1,0,'2030-01-01 00:00:08.000000','2030-01-01 01:05:08.000000','2030-01-01 00:00:08.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(9,9,1,1,'completed','',1,1,0,'2030-01-01 00:00:09.000000','2030-01-01 01:05:09.000000','2030-01-01 00:00:09.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(10,10,1,1,'completed','',1,1,0,'2030-01-01 00:00:10.000000','2030-01-01 01:05:10.000000','2030-01-01 00:00:10.000000',1.5,1,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(11,11,1,1,'completed','',1,1,0,'2030-01-01 00:00:11.000000','2030-01-01 01:05:11.000000','2030-01-01 00:00:11.000000',1.5,2,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(12,12,1,1,'completed','',1,1,0,'2030-01-01 00:00:12.000000','2030-01-01 01:05:12.000000','2030-01-01 00:00:12.000000',1.5,2,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(13,13,1,1,'completed','',1,1,0,'2030-01-01 00:00:13.000000','2030-01-01 01:05:13.000000','2030-01-01 00:00:13.000000',1.5,2,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(14,14,1,1,'completed','',1,1,0,'2030-01-01 00:00:14.000000','2030-01-01 01:05:14.000000','2030-01-01 00:00:14.000000',1.5,2,NULL,NULL,NULL,NULL,X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',NULL);
INSERT INTO "attempts" VALUES(15,15,1,2,'completed','',1,1,0,'2030-01-01 00:00:15.000000','2030-01-01 01:05:15.000000','2030-01-01 00:00:15.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(16,16,1,2,'completed','',1,1,0,'2030-01-01 00:00:16.000000','2030-01-01 01:05:16.000000','2030-01-01 00:00:16.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(17,17,1,2,'completed','',1,1,0,'2030-01-01 00:00:17.000000','2030-01-01 01:05:17.000000','2030-01-01 00:00:17.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(18,18,1,2,'completed','',1,1,0,'2030-01-01 00:00:18.000000','2030-01-01 01:05:18.000000','2030-01-01 00:00:18.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(19,19,1,2,'completed','',1,1,0,'2030-01-01 00:00:19.000000','2030-01-01 01:05:19.000000','2030-01-01 00:00:19.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(20,20,1,2,'completed','',1,1,0,'2030-01-01 00:00:20.000000','2030-01-01 01:05:20.000000','2030-01-01 00:00:20.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(21,21,1,2,'completed','',1,1,0,'2030-01-01 00:00:21.000000','2030-01-01 01:05:21.000000','2030-01-01 00:00:21.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(22,22,1,2,'completed','',1,1,0,'2030-01-01 00:00:22.000000','2030-01-01 01:05:22.000000','2030-01-01 00:00:22.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(23,23,1,2,'completed','',1,1,0,'2030-01-01 00:00:23.000000','2030-01-01 01:05:23.000000','2030-01-01 00:00:23.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(24,24,1,2,'completed','',1,1,0,'2030-01-01 00:00:24.000000','2030-01-01 01:05:24.000000','2030-01-01 00:00:24.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(25,25,1,2,'completed','',1,1,0,'2030-01-01 00:00:25.000000','2030-01-01 01:05:25.000000','2030-01-01 00:00:25.000000',1.5,1,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "attempts" VALUES(26,26,1,2,'crashed','',1,1,0,'2030-01-01 00:00:26.000000','2030-01-01 01:05:26.000000','2030-01-01 00:00:26.000000',1.5,1,'[{"variables": {"HSA_ENABLE_SDMA": "0"}}]','[{"kind": "reset", "message": "GPU reset begin!", "boot_id": "boot-1", "sequence": "7"}]',NULL,'{"case_id": "probe/kernel", "reason": "the GPU was reset"}',NULL,NULL);
INSERT INTO "attempts" VALUES(27,27,1,2,NULL,'',1,0,0,'2030-01-01 00:00:26.000000','2030-01-01 01:05:26.000000',NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE authority (
	id INTEGER NOT NULL, 
	certificate TEXT NOT NULL, 
	private_key TEXT NOT NULL, 
	CONSTRAINT authority_pk PRIMARY KEY (id)
);
INSERT INTO "authority" VALUES(1,'left out of the sample','left out of the sample');
CREATE TABLE "case_rows" (
	attempt_id INTEGER NOT NULL, 
	position INTEGER NOT NULL, 
	case_id INTEGER NOT NULL, 
	seconds DOUBLE NOT NULL, 
	ended_check BOOLEAN NOT NULL, 
	verdict TEXT NOT NULL, 
	message TEXT NOT NULL, 
	details JSON, 
	conditions TEXT, 
	definition TEXT, 
	telemetry BLOB, 
	series_id INTEGER, message_number INTEGER, 
	CONSTRAINT case_results_pk PRIMARY KEY (attempt_id, position), 
	CONSTRAINT case_results_attempt_id_fk FOREIGN KEY(attempt_id) REFERENCES attempts (id) ON DELETE CASCADE
)
 WITHOUT ROWID

;
INSERT INTO "case_rows" VALUES(1,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(1,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(2,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(2,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(3,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(3,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(4,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(4,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(5,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(5,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(6,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(6,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(7,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(7,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(8,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(8,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(9,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(9,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(10,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(10,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(11,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(11,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(12,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(12,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(13,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(13,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(14,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(14,1,2,0.0,0,'pass','','{"gr\u00f6\u00dfe": "4096"}','clean','v1',X'0805221B090000000065CDDD4111000000205FA0E24119000000A04F9BE541',1,NULL);
INSERT INTO "case_rows" VALUES(15,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(15,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(16,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(16,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(17,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(17,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(18,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(18,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(19,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(19,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(20,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(20,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(21,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(21,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(22,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(22,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(23,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(23,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(24,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(24,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(25,0,1,0.0,0,'pass','',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(25,1,2,0.0,0,'pass','',NULL,'clean','v1',NULL,2,NULL);
INSERT INTO "case_rows" VALUES(26,0,1,0.0,0,'fail','it hung',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(26,1,4,0.0,0,'error','','{"traceback": 0}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "case_rows" VALUES(26,2,3,0.0,0,'error','','{"traceback": 0}',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE case_texts (
	attempt_id INTEGER NOT NULL, 
	number INTEGER NOT NULL, 
	base INTEGER, 
	base_length INTEGER NOT NULL, 
	rest TEXT NOT NULL, 
	CONSTRAINT case_texts_pk PRIMARY KEY (attempt_id, number), 
	CONSTRAINT case_texts_attempt_id_fk FOREIGN KEY(attempt_id) REFERENCES attempts (id) ON DELETE CASCADE
);
INSERT INTO "case_texts" VALUES(26,0,NULL,0,'one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
one line
');
CREATE TABLE cases (
	id INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	check_name TEXT NOT NULL, 
	name TEXT NOT NULL, 
	device TEXT NOT NULL, 
	variant TEXT NOT NULL, 
	CONSTRAINT cases_pk PRIMARY KEY (id), 
	CONSTRAINT cases_digest_key UNIQUE (digest)
);
INSERT INTO "cases" VALUES(1,'553ed7e932f22bc4817dc15b3038de61','probe','probe/kernel','cpu','');
INSERT INTO "cases" VALUES(2,'5de1b92addb8ed8b0fa1b2d5e6dd5510','matmul','matmul/bf16/4096','cpu','');
INSERT INTO "cases" VALUES(3,'7bad3a6e2df5d760857dc512576d3a41','probe','probe/b','cpu','');
INSERT INTO "cases" VALUES(4,'9a5eb02353d9efaee627b049cf7471cc','probe','probe/a','cpu','');
CREATE TABLE catalogues (
	id INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	body BLOB NOT NULL, 
	CONSTRAINT catalogues_pk PRIMARY KEY (id), 
	CONSTRAINT catalogues_digest_key UNIQUE (digest)
);
INSERT INTO "catalogues" VALUES(1,'4a9c6048a65c850f2d0f88b11de1620a',X'0A070A0570726F62650A270A066D61746D756C221D0A0573697A65731001180139000000000000F03F41000000000000D04012180A05717569636B1A0570726F62651A066D61746D756C20011A1A0A0F4853415F454E41424C455F53444D4112045B30315D1A0130');
CREATE TABLE changes (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	made_at DATETIME NOT NULL, 
	actor TEXT NOT NULL, 
	token_id TEXT NOT NULL, 
	method TEXT NOT NULL, 
	request TEXT NOT NULL
);
INSERT INTO "changes" VALUES(1,'2030-01-01 00:00:26.000000','anonymous','','CreateKnownIssue','cases: "probe/x" reason: "known" host: "halo"');
CREATE TABLE finding_cases (
	finding_id INTEGER NOT NULL, 
	subject TEXT NOT NULL, 
	name TEXT NOT NULL, 
	variant TEXT NOT NULL, 
	workload_id INTEGER, 
	expected DOUBLE, 
	value DOUBLE, 
	unit TEXT NOT NULL, 
	change DOUBLE, 
	standing TEXT, 
	case_id INTEGER, 
	message TEXT NOT NULL, 
	recovered BOOLEAN NOT NULL, message_number INTEGER, 
	CONSTRAINT finding_cases_pk PRIMARY KEY (finding_id, subject), 
	CONSTRAINT finding_cases_case_id_fk FOREIGN KEY(case_id) REFERENCES cases (id), 
	CONSTRAINT finding_cases_finding_id_fk FOREIGN KEY(finding_id) REFERENCES findings (id) ON DELETE CASCADE, 
	CONSTRAINT finding_cases_workload_id_fk FOREIGN KEY(workload_id) REFERENCES workloads (id)
);
INSERT INTO "finding_cases" VALUES(1,'series 1','matmul/bf16/4096','',1,30000013065445.8,1.99999892782231835936e+13,'FLOP/s',-3.33333981068851814555e-01,NULL,NULL,'',0,NULL);
INSERT INTO "finding_cases" VALUES(2,'case deba1a55 1','probe/kernel','',NULL,NULL,NULL,'',NULL,'deba1a55977274398ade812b5e2e2539',1,'it hung',0,NULL);
CREATE TABLE findings (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	public_id TEXT NOT NULL, 
	host_id INTEGER NOT NULL, 
	kind TEXT NOT NULL, 
	state TEXT NOT NULL, 
	runtime TEXT NOT NULL, 
	device TEXT NOT NULL, 
	good_fingerprint_id INTEGER, 
	bad_fingerprint_id INTEGER, 
	cause JSON NOT NULL, 
	began_at DATETIME NOT NULL, 
	opened_at DATETIME NOT NULL, 
	ended_at DATETIME, 
	note TEXT NOT NULL, messages JSON, synopsis BLOB, workaround TEXT, looked_up BOOLEAN, 
	CONSTRAINT findings_bad_fingerprint_id_fk FOREIGN KEY(bad_fingerprint_id) REFERENCES fingerprints (id), 
	CONSTRAINT findings_good_fingerprint_id_fk FOREIGN KEY(good_fingerprint_id) REFERENCES fingerprints (id), 
	CONSTRAINT findings_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE, 
	CONSTRAINT findings_public_id_key UNIQUE (public_id)
);
INSERT INTO "findings" VALUES(1,'500d92792140',1,'regression','open','default','cpu',1,2,'{"summary": "kernel kernel-a -> kernel-b", "changes": [{"component": "kernel", "before": "kernel-a", "after": "kernel-b"}], "last_good_job_id": "0c592a8e39f78170", "first_bad_job_id": "beb28339bf138c81"}','2030-01-01 00:00:11.000000','2030-01-01 00:00:13.000000',NULL,'',NULL,X'9401919CA87365726965732031B06D61746D756C2F626631362F34303936A001CB42BB48EC1F3CE5CDCB42B2309C41A60F2FA6464C4F502F73CBBFD555580CD58454C0C0A0C29194B06D61746D756C2F626631362F343039360101CB3FD555580CD5845480',NULL,NULL);
INSERT INTO "findings" VALUES(2,'d944805cbd56',2,'new_failure','open','default','cpu',1,1,'{"summary": "nothing that is recorded", "last_good_job_id": "2794a0c147ff4476", "first_bad_job_id": "c8a94968deb2b62f"}','2030-01-01 00:00:26.000000','2030-01-01 00:00:26.000000',NULL,'',NULL,X'9401919CAF636173652064656261316135352031AC70726F62652F6B65726E656CA0C0C0C0A0C0D920646562613161353539373732373433393861646538313262356532653235333901A769742068756E67C29194AC70726F62652F6B65726E656C01010081D9206465626131613535393737323734333938616465383132623565326532353339C40102',NULL,NULL);
CREATE TABLE fingerprints (
	id INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	components JSON NOT NULL, 
	CONSTRAINT fingerprints_pk PRIMARY KEY (id), 
	CONSTRAINT fingerprints_digest_key UNIQUE (digest)
);
INSERT INTO "fingerprints" VALUES(1,'a','{"kernel": "kernel-a"}');
INSERT INTO "fingerprints" VALUES(2,'b','{"kernel": "kernel-b"}');
CREATE TABLE former_names (
	name TEXT NOT NULL, 
	host_id INTEGER NOT NULL, 
	CONSTRAINT former_names_pk PRIMARY KEY (name, host_id), 
	CONSTRAINT former_names_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "former_names" VALUES('old',2);
CREATE TABLE hosts (
	id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	agent_id TEXT NOT NULL, 
	epoch BIGINT NOT NULL, 
	connected BOOLEAN NOT NULL, 
	not_ready_reason TEXT, 
	state TEXT, 
	state_reason TEXT NOT NULL, 
	wait_reason TEXT NOT NULL, 
	withheld_runtimes JSON NOT NULL, 
	attention TEXT NOT NULL, 
	cordon_reason TEXT, 
	stacks JSON NOT NULL, 
	first_seen_at DATETIME NOT NULL, 
	last_seen_at DATETIME NOT NULL, 
	address TEXT NOT NULL, 
	metrics_address TEXT NOT NULL, 
	agent_version TEXT NOT NULL, 
	simulated BOOLEAN NOT NULL, 
	gpus JSON NOT NULL, 
	digest TEXT, 
	catalogue_id INTEGER NOT NULL, reasons JSON, had_gpu BOOLEAN, instance TEXT DEFAULT '' NOT NULL, rivalry JSON, own_labels JSON, relabelled INTEGER DEFAULT '0' NOT NULL, 
	CONSTRAINT hosts_pk PRIMARY KEY (id), 
	CONSTRAINT hosts_catalogue_id_fk FOREIGN KEY(catalogue_id) REFERENCES catalogues (id), 
	CONSTRAINT hosts_name_key UNIQUE (name)
);
INSERT INTO "hosts" VALUES(1,'halo','id-halo',1,1,NULL,NULL,'','','{}','',NULL,'{"default": "a", "": "a"}','2030-01-01 00:00:00.000000','2030-01-01 00:00:00.000000','::1','','',0,'[]','8eca9571f5d18cb317f06b386c047165',1,NULL,NULL,'first',NULL,'{"rack": "a"}',0);
INSERT INTO "hosts" VALUES(2,'other','id-other',1,1,NULL,NULL,'','','{}','',NULL,'{"default": "a", "": "a"}','2030-01-01 00:00:00.000000','2030-01-01 00:00:00.000000','::1','','',0,'[]','51518358f485fd7764c7e1974594b3ae',1,NULL,NULL,'first',NULL,'{}',0);
INSERT INTO "hosts" VALUES(3,'newcomer','id-newcomer',1,1,NULL,NULL,'','','{}','',NULL,'{"default": "a", "": "a"}','2030-01-01 00:00:26.000000','2030-01-01 00:00:26.000000','::1','','',0,'[]','c2dcdd9e3d19df7c3fa8714241a11241',1,NULL,NULL,'first',NULL,'{}',0);
CREATE TABLE "jobs" (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	public_id TEXT NOT NULL, 
	submission_id INTEGER, 
	schedule_id INTEGER, 
	schedule TEXT, 
	tick DATETIME, 
	forced BOOLEAN NOT NULL, 
	lapses BOOLEAN NOT NULL, 
	served_at DATETIME, 
	rerun BOOLEAN NOT NULL, 
	created_by TEXT, 
	rerun_schedule_id INTEGER, 
	gpu_runtime TEXT, 
	host_id INTEGER NOT NULL, 
	state TEXT NOT NULL, 
	verdict TEXT, 
	reason TEXT NOT NULL, 
	spec JSON NOT NULL, 
	run_now BOOLEAN NOT NULL, 
	limit_seconds DOUBLE NOT NULL, 
	created_at DATETIME NOT NULL, 
	deadline DATETIME, 
	ended_at DATETIME, 
	offers INTEGER NOT NULL, 
	passed INTEGER NOT NULL, 
	warned INTEGER NOT NULL, 
	failed INTEGER NOT NULL, 
	skipped INTEGER NOT NULL, 
	errored INTEGER NOT NULL, 
	progress JSON, 
	revision BIGINT NOT NULL, 
	runtime TEXT DEFAULT ('') NOT NULL, 
	CONSTRAINT jobs_public_id_key UNIQUE (public_id), 
	CONSTRAINT jobs_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id), 
	CONSTRAINT jobs_submission_id_fk FOREIGN KEY(submission_id) REFERENCES submissions (id), 
	CONSTRAINT jobs_submission_id_host_id_runtime_key UNIQUE (submission_id, host_id, runtime), 
	CONSTRAINT jobs_schedule_id_tick_host_id_runtime_key UNIQUE (schedule_id, tick, host_id, runtime)
);
INSERT INTO "jobs" VALUES(1,'1fdf1714dccb8926',1,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 96302726, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:01.000000',NULL,'2030-01-01 00:00:01.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(2,'6298120284e5786b',2,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 268139140, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:02.000000',NULL,'2030-01-01 00:00:02.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(3,'ff26a0c2c64a4bf2',3,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 724714873, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:03.000000',NULL,'2030-01-01 00:00:03.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(4,'186e45b23c2ee6f1',4,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 998086380, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:04.000000',NULL,'2030-01-01 00:00:04.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(5,'9b49664e26ceb781',5,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1707167072, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:05.000000',NULL,'2030-01-01 00:00:05.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(6,'e6701d541bff53dd',6,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 594786445, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:06.000000',NULL,'2030-01-01 00:00:06.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(7,'8815209a24bef910',7,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 84287242, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:07.000000',NULL,'2030-01-01 00:00:07.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(8,'7a8b209460a894a5',8,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 756653615, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:08.000000',NULL,'2030-01-01 00:00:08.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(9,'66468bc004d99e96',9,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1737604930, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:09.000000',NULL,'2030-01-01 00:00:09.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(10,'0c592a8e39f78170',10,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 2110756457, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:10.000000',NULL,'2030-01-01 00:00:10.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(11,'beb28339bf138c81',11,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1856325913, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:11.000000',NULL,'2030-01-01 00:00:11.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(12,'7af4089c11632ee6',12,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1629115584, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:12.000000',NULL,'2030-01-01 00:00:12.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(13,'3368bbfe07d4e873',13,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 992413948, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:13.000000',NULL,'2030-01-01 00:00:13.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(14,'f728e9078121eb1d',14,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 266514852, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:14.000000',NULL,'2030-01-01 00:00:14.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(15,'a2f87c7f742c2a45',15,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 821063595, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:15.000000',NULL,'2030-01-01 00:00:15.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(16,'66a1e6d33f403239',16,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 606063710, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:16.000000',NULL,'2030-01-01 00:00:16.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(17,'58939e2e008c2118',17,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 2095687517, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:17.000000',NULL,'2030-01-01 00:00:17.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(18,'7168ac4deeed3cbb',18,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 629776062, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:18.000000',NULL,'2030-01-01 00:00:18.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(19,'676b0fdd5df5de99',19,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1570670913, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:19.000000',NULL,'2030-01-01 00:00:19.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(20,'508ad3ea2b5afb53',20,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 992526265, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:20.000000',NULL,'2030-01-01 00:00:20.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(21,'47dbc5220a032a28',21,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1538194116, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:21.000000',NULL,'2030-01-01 00:00:21.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(22,'c3a6727f11e79e0d',22,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1487450102, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:22.000000',NULL,'2030-01-01 00:00:22.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(23,'05507ab6fff5537b',23,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1100173527, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:23.000000',NULL,'2030-01-01 00:00:23.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(24,'fdbc3551c1cbab58',24,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 565821218, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:24.000000',NULL,'2030-01-01 00:00:24.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(25,'2794a0c147ff4476',25,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','pass','','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1393609777, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:25.000000',NULL,'2030-01-01 00:00:25.000000',1,2,0,0,0,0,NULL,2,'default');
INSERT INTO "jobs" VALUES(26,'c8a94968deb2b62f',26,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'finished','fail','probe/kernel: it hung','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1387606148, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:26.000000',NULL,'2030-01-01 00:00:26.000000',1,0,0,1,0,2,NULL,2,'default');
INSERT INTO "jobs" VALUES(27,'a10a90a05ef22c9c',27,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,2,'running',NULL,'','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 1298971472, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:26.000000',NULL,NULL,1,0,0,0,0,0,NULL,1,'default');
INSERT INTO "jobs" VALUES(28,'3d62381f3f9ee47c',28,NULL,NULL,NULL,0,0,NULL,0,NULL,NULL,NULL,1,'queued',NULL,'','{"checks": ["quick"], "runtime": "default", "devices": ["cpu"], "seed": 606640302, "timeout": "600s", "open_ended": true}',0,3600.0,'2030-01-01 00:00:26.000000',NULL,NULL,0,0,0,0,0,0,NULL,0,'default');
CREATE TABLE kernel_events (
	id INTEGER NOT NULL, 
	host_id INTEGER NOT NULL, 
	boot_id TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	occurred_at DATETIME NOT NULL, 
	seconds_since_boot DOUBLE NOT NULL, 
	kind TEXT NOT NULL, 
	pci TEXT NOT NULL, 
	message TEXT NOT NULL, 
	process TEXT NOT NULL, 
	pid BIGINT NOT NULL, 
	CONSTRAINT kernel_events_pk PRIMARY KEY (id), 
	CONSTRAINT kernel_events_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE, 
	CONSTRAINT kernel_events_host_id_boot_id_sequence_key UNIQUE (host_id, boot_id, sequence)
);
INSERT INTO "kernel_events" VALUES(1,2,'boot-1',7,'2030-01-01 00:00:26.000000',0.0,'reset','','GPU reset begin!','',0);
CREATE TABLE known_issues (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	public_id TEXT NOT NULL, 
	cases JSON NOT NULL, 
	reason TEXT NOT NULL, 
	stack JSON NOT NULL, 
	fingerprint_digest TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT known_issues_public_id_key UNIQUE (public_id)
);
INSERT INTO "known_issues" VALUES(1,'f7daab00','["probe/x"]','known','{"kernel": "kernel-a"}','a','2030-01-01 00:00:26.000000');
CREATE TABLE labels (
	host_id INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	value TEXT NOT NULL, 
	CONSTRAINT labels_pk PRIMARY KEY (host_id, name), 
	CONSTRAINT labels_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "labels" VALUES(1,'rack','a');
CREATE TABLE measurements (
	attempt_id INTEGER NOT NULL, 
	position INTEGER NOT NULL, 
	ordinal INTEGER NOT NULL, 
	value DOUBLE NOT NULL, 
	quantity_id INTEGER NOT NULL, 
	samples BLOB, 
	CONSTRAINT measurements_pk PRIMARY KEY (attempt_id, position, ordinal), 
	CONSTRAINT measurements_attempt_id_fk FOREIGN KEY(attempt_id, position) REFERENCES "case_rows" (attempt_id, position) ON DELETE CASCADE
)
 WITHOUT ROWID

;
INSERT INTO "measurements" VALUES(1,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(2,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(3,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(4,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(5,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(6,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(7,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(8,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(9,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(10,1,0,30000000000000.0,1,X'000028F31103BB420000E057EB48BB42');
INSERT INTO "measurements" VALUES(11,1,0,20000000000000.0,1,X'000070F70B02B242000040E59C30B242');
INSERT INTO "measurements" VALUES(12,1,0,20000000000000.0,1,X'000070F70B02B242000040E59C30B242');
INSERT INTO "measurements" VALUES(13,1,0,20000000000000.0,1,X'000070F70B02B242000040E59C30B242');
INSERT INTO "measurements" VALUES(14,1,0,20000000000000.0,1,X'000070F70B02B242000040E59C30B242');
INSERT INTO "measurements" VALUES(15,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(16,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(17,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(18,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(19,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(20,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(21,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(22,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(23,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(24,1,0,30000000000000.0,1,NULL);
INSERT INTO "measurements" VALUES(25,1,0,20000000000000.0,1,NULL);
CREATE TABLE news (
	id INTEGER NOT NULL, 
	host_id INTEGER NOT NULL, 
	finding_id INTEGER, 
	CONSTRAINT news_pk PRIMARY KEY (id), 
	CONSTRAINT news_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "news" VALUES(1,1,NULL);
CREATE TABLE outbox (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	receiver TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	tone TEXT NOT NULL, 
	title TEXT NOT NULL, 
	body TEXT NOT NULL, 
	CONSTRAINT outbox_receiver_fk FOREIGN KEY(receiver) REFERENCES receivers (name) ON DELETE CASCADE
);
INSERT INTO "outbox" VALUES(1,'json','2030-01-01 00:05:26.000000','warning','halo is slower in matmul','What: 33 % slower in matmul/bf16/4096 in runtime default: 30 TFLOP/s -> 20 TFLOP/s
Changed: kernel kernel-a -> kernel-b
To do: Undo that change, and test again. Details: apufleet findings show 500d92792140
Any hosts that follow are summed up within 12 hours.
https://fleet/findings/500d92792140');
INSERT INTO "outbox" VALUES(2,'json','2030-01-01 00:05:26.000000','failure','other is failing probe','What: probe/kernel used to pass and now fails in runtime default: it hung
Changed: nothing that is recorded
Evidence points to this machine: 0 of 1 other host on the same build show it too
Also: other had a GPU reset
To do: Trust no results from there until it passes. Details: apufleet status --host other
The next reset is told after an update, or 36 hours with none.
Any hosts that follow are summed up within 12 hours.
https://fleet/hosts/other');
CREATE TABLE probe (
	id INTEGER NOT NULL, 
	offline_before DATETIME NOT NULL, 
	filler BLOB NOT NULL, 
	CONSTRAINT probe_pk PRIMARY KEY (id)
);
INSERT INTO "probe" VALUES(1,'2030-01-01 00:15:26.000000',X'');
CREATE TABLE quantities (
	id INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	name TEXT NOT NULL, 
	unit TEXT NOT NULL, 
	better TEXT, 
	CONSTRAINT quantities_pk PRIMARY KEY (id), 
	CONSTRAINT quantities_digest_key UNIQUE (digest)
);
INSERT INTO "quantities" VALUES(1,'a6c945afac232ff79a9405e8cd6434fb','throughput','FLOP/s','higher');
CREATE TABLE quarantines (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	public_id TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	case_name TEXT NOT NULL, 
	fingerprint_digest TEXT NOT NULL, 
	reason TEXT NOT NULL, 
	host TEXT NOT NULL, 
	job TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	CONSTRAINT quarantines_digest_key UNIQUE (digest), 
	CONSTRAINT quarantines_public_id_key UNIQUE (public_id)
);
INSERT INTO "quarantines" VALUES(1,'450d29724c5f','13435383ac11083b2c03b668d0dba05b','probe/kernel','a','the GPU was reset','other','c8a94968deb2b62f','2030-01-01 00:00:26.000000');
CREATE TABLE receivers (
	name TEXT NOT NULL, 
	added_at DATETIME NOT NULL, 
	seen_at DATETIME NOT NULL, 
	next_try_at DATETIME NOT NULL, 
	delivered_at DATETIME, 
	failing_since DATETIME, 
	failures INTEGER NOT NULL, 
	error TEXT NOT NULL, 
	dropped INTEGER NOT NULL, 
	CONSTRAINT receivers_pk PRIMARY KEY (name)
);
INSERT INTO "receivers" VALUES('json','2030-01-01 00:00:26.000000','2030-01-01 00:00:26.000000','2030-01-01 00:00:26.000000',NULL,NULL,0,'',0);
CREATE TABLE reruns (
	series_id INTEGER NOT NULL, 
	host_id INTEGER NOT NULL, 
	CONSTRAINT reruns_pk PRIMARY KEY (series_id), 
	CONSTRAINT reruns_series_id_fk FOREIGN KEY(series_id) REFERENCES series (id) ON DELETE CASCADE
);
INSERT INTO "reruns" VALUES(1,1);
INSERT INTO "reruns" VALUES(2,2);
CREATE TABLE retention_clock (
	id INTEGER NOT NULL, 
	reached DATETIME NOT NULL, 
	CONSTRAINT retention_clock_pk PRIMARY KEY (id)
);
INSERT INTO "retention_clock" VALUES(1,'2030-01-01 00:00:26.000000');
CREATE TABLE runtimes (
	host_id INTEGER NOT NULL, 
	position INTEGER NOT NULL, 
	name TEXT NOT NULL, 
	kind TEXT, 
	source TEXT NOT NULL, 
	device TEXT NOT NULL, 
	fingerprint_id INTEGER, 
	problem TEXT NOT NULL, device_named BOOLEAN, provides TEXT DEFAULT '' NOT NULL, trial BOOLEAN, 
	CONSTRAINT runtimes_pk PRIMARY KEY (host_id, position), 
	CONSTRAINT runtimes_fingerprint_id_fk FOREIGN KEY(fingerprint_id) REFERENCES fingerprints (id), 
	CONSTRAINT runtimes_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "runtimes" VALUES(1,0,'default',NULL,'','cpu',1,'',0,'',0);
INSERT INTO "runtimes" VALUES(2,0,'default',NULL,'','cpu',1,'',0,'',0);
INSERT INTO "runtimes" VALUES(3,0,'default',NULL,'','cpu',1,'',0,'',0);
CREATE TABLE schedules (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	name TEXT NOT NULL, 
	body BLOB NOT NULL, 
	paused BOOLEAN NOT NULL, 
	next_tick DATETIME, 
	last_tick DATETIME, since DATETIME, 
	CONSTRAINT schedules_name_key UNIQUE (name)
);
INSERT INTO "schedules" VALUES(1,'nightly',X'0A076E696768746C7912070A05717569636B220A30203232202A202A202A320D4575726F70652F4265726C696E6001',0,'2030-01-01 21:00:00.000000',NULL,'2030-01-01 00:00:26.000000');
CREATE TABLE series (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	host_id INTEGER NOT NULL, 
	workload_id INTEGER NOT NULL, 
	status TEXT NOT NULL, 
	runs INTEGER NOT NULL, 
	baseline DOUBLE, 
	level DOUBLE, 
	peer_level DOUBLE, 
	accepted_level DOUBLE, 
	usual BLOB NOT NULL, 
	changed BLOB NOT NULL, 
	first_fingerprint_id INTEGER, 
	fingerprint_id INTEGER, 
	job_id INTEGER, 
	updated_at DATETIME NOT NULL, 
	CONSTRAINT series_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE, 
	CONSTRAINT series_workload_id_fk FOREIGN KEY(workload_id) REFERENCES workloads (id), 
	CONSTRAINT series_host_id_workload_id_key UNIQUE (host_id, workload_id)
);
INSERT INTO "series" VALUES(1,1,1,'slower',13,3.103221893310546875e+01,3.0626752853393554687e+01,NULL,NULL,X'FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841',X'9703F5419703F5419703F5419703F541',1,2,14,'2030-01-01 00:00:14.000000');
INSERT INTO "series" VALUES(2,2,1,'suspected',11,3.103221893310546875e+01,3.103221893310546875e+01,NULL,NULL,X'FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F841FC41F8419703F541',X'',1,1,25,'2030-01-01 00:00:25.000000');
CREATE TABLE stack_history (
	id INTEGER NOT NULL, 
	host_id INTEGER NOT NULL, 
	runtime TEXT NOT NULL, 
	fingerprint_id INTEGER NOT NULL, 
	seen_at DATETIME NOT NULL, 
	CONSTRAINT stack_history_pk PRIMARY KEY (id), 
	CONSTRAINT stack_history_fingerprint_id_fk FOREIGN KEY(fingerprint_id) REFERENCES fingerprints (id), 
	CONSTRAINT stack_history_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "stack_history" VALUES(1,1,'default',1,'2030-01-01 00:00:00.000000');
INSERT INTO "stack_history" VALUES(2,2,'default',1,'2030-01-01 00:00:00.000000');
INSERT INTO "stack_history" VALUES(3,3,'default',1,'2030-01-01 00:00:26.000000');
CREATE TABLE standings (
	host_id INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	runtime TEXT NOT NULL, 
	check_name TEXT NOT NULL, 
	device TEXT NOT NULL, 
	variant TEXT NOT NULL, 
	routine BOOLEAN NOT NULL, 
	verdict TEXT NOT NULL, 
	job TEXT NOT NULL, 
	fingerprint_id INTEGER, 
	checked_at DATETIME NOT NULL, 
	scorecard BLOB NOT NULL, standing BLOB, attempt_id INTEGER, revision BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT standings_pk PRIMARY KEY (host_id, digest), 
	CONSTRAINT standings_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "standings" VALUES(1,'deba1a55977274398ade812b5e2e2539','default','probe','cpu','',1,'pass','f728e9078121eb1d',2,'2030-01-01 00:00:14.000000',X'78016B5A5690585C9C5A3C71321FD31146A66549A5993929C59326AF30B14C4E364A4A31070A1E6198BCC2D2C4D4DCCCC2D010CC050031191305',X'789CE3624F494D4B2CCD2911622D28CA4F4A95624E2E2835B2E76014E201F3F5B3538BF25273C0C24A1A5C0269E64616A99606E616864686A9498629820C0C0DCADFCCEE384A71589A989A9B59181A2A3126592570813408B1261565A6A64911AD8F781B9C8856E945B4CA083E00F6D4437D',14,14);
INSERT INTO "standings" VALUES(1,'9954863bb6cef3608cc3341b296f6246','default','matmul','cpu','',1,'pass','f728e9078121eb1d',2,'2030-01-01 00:00:14.000000',X'78016B5A5690585C9C5A3C71321FD31146966549A5993929C59326AF30B14C4E364A4A31070A1E6198BCC2D2C4D4DCCCC2D010CC05003191130B',X'789CE3624F494D4B2CCD291162CB4D2CC92DCD91624E2E283572E66014128008E827A5199AE99B18589A81A59434B804D2CC8D2C522D0DCC2D0C8D0C53930C530419181A94BF99DD7194E2B034313537B3303454624CB24AE0026910624D2ACA4C4D93225A1FF1363811ADD28B6895117C00D0344426',14,14);
INSERT INTO "standings" VALUES(2,'deba1a55977274398ade812b5e2e2539','default','probe','cpu','',1,'fail','c8a94968deb2b62f',1,'2030-01-01 00:00:26.000000',X'78016B5A96549A9993523C71F20A13CBE464A3A414F3230C471899962515E567A7E635224419990097D510DE',X'789CE3624F494D4B2CCD2911622D28CA4F4A95624E2E28D5F2E36016E201F3F5B3538BF25273C0C24A1A5C02C91689962696661629A9494649664669820C0C0D6ADFCCEE384A71985826271B25A5982B31266AB16796286494E6A55BB43CBC329555CB938355881D625E228C9144A29950A37239D828739A0EC8698945B9A9290A2519A90A19F9C5250A1A85A589458979259979A90A26A606294696E64626C9A6699A46F614868491242E8F33582570811842AC494599A9695240238DCC2D4D120D920D4DCCD3D24C4CCCCD80463A601AA944B44A27A29DE945B4CA081E0092BC9CE0',26,12);
INSERT INTO "standings" VALUES(2,'9954863bb6cef3608cc3341b296f6246','default','matmul','cpu','',1,'pass','2794a0c147ff4476',1,'2030-01-01 00:00:25.000000',X'78016B5A5690585C9C5A3C71B224E31146966549A599392940DE0A13CBE464A3A41473A0E011060030670EA3',X'789CE3624F494D4B2CCD291162CB4D2CC92DCD91624E2E283572E66014128008E827A5199AE99B18589A81A59434B8048CCC2D4D120D920D4DCCD3D24C4CCCCD0419181CD4BE99DD7194E230B14C4E364A4A3157624CB44AE0026910624D2ACA4C4D93225A1FF1363811ADD28B689511DC00412145A9',25,11);
CREATE TABLE submissions (
	id INTEGER NOT NULL, 
	request_id TEXT, 
	request_digest TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	job_ids JSON, 
	CONSTRAINT submissions_pk PRIMARY KEY (id), 
	CONSTRAINT submissions_request_id_key UNIQUE (request_id)
);
INSERT INTO "submissions" VALUES(1,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:01.000000',NULL);
INSERT INTO "submissions" VALUES(2,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:02.000000',NULL);
INSERT INTO "submissions" VALUES(3,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:03.000000',NULL);
INSERT INTO "submissions" VALUES(4,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:04.000000',NULL);
INSERT INTO "submissions" VALUES(5,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:05.000000',NULL);
INSERT INTO "submissions" VALUES(6,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:06.000000',NULL);
INSERT INTO "submissions" VALUES(7,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:07.000000',NULL);
INSERT INTO "submissions" VALUES(8,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:08.000000',NULL);
INSERT INTO "submissions" VALUES(9,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:09.000000',NULL);
INSERT INTO "submissions" VALUES(10,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:10.000000',NULL);
INSERT INTO "submissions" VALUES(11,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:11.000000',NULL);
INSERT INTO "submissions" VALUES(12,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:12.000000',NULL);
INSERT INTO "submissions" VALUES(13,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:13.000000',NULL);
INSERT INTO "submissions" VALUES(14,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:14.000000',NULL);
INSERT INTO "submissions" VALUES(15,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:15.000000',NULL);
INSERT INTO "submissions" VALUES(16,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:16.000000',NULL);
INSERT INTO "submissions" VALUES(17,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:17.000000',NULL);
INSERT INTO "submissions" VALUES(18,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:18.000000',NULL);
INSERT INTO "submissions" VALUES(19,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:19.000000',NULL);
INSERT INTO "submissions" VALUES(20,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:20.000000',NULL);
INSERT INTO "submissions" VALUES(21,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:21.000000',NULL);
INSERT INTO "submissions" VALUES(22,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:22.000000',NULL);
INSERT INTO "submissions" VALUES(23,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:23.000000',NULL);
INSERT INTO "submissions" VALUES(24,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:24.000000',NULL);
INSERT INTO "submissions" VALUES(25,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:25.000000',NULL);
INSERT INTO "submissions" VALUES(26,NULL,'5cd35fab169714a32395bc2f81afef74','2030-01-01 00:00:26.000000',NULL);
INSERT INTO "submissions" VALUES(27,'twice','d1d57424ce0f443f4afca10e5adae0af','2030-01-01 00:00:26.000000',NULL);
INSERT INTO "submissions" VALUES(28,NULL,'413af3e1ad85102962789537a6a1b536','2030-01-01 00:00:26.000000',NULL);
CREATE TABLE tokens (
	id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
	public_id TEXT NOT NULL, 
	secret_hash TEXT NOT NULL, 
	name TEXT NOT NULL, 
	role TEXT NOT NULL, 
	host TEXT, 
	created_at DATETIME NOT NULL, 
	created_by TEXT NOT NULL, 
	ends_at DATETIME, 
	revoked BOOLEAN NOT NULL, 
	CONSTRAINT tokens_host_key UNIQUE (host), 
	CONSTRAINT tokens_public_id_key UNIQUE (public_id)
);
INSERT INTO "tokens" VALUES(1,'0d180d3f49c1fd8d','1b81279c634f7ecf993a8791bccef68d9ed82338af42bdaa7212e691e440433a','viewer','viewer',NULL,'2030-01-01 00:00:26.000000','admin',NULL,0);
INSERT INTO "tokens" VALUES(2,'0000000000000000','f9a2ba511957122bfa67b029061c679703494540b35f02e0e0496a3b0cdcc46a','halo','agent','halo','2030-01-01 00:00:26.000000','join',NULL,0);
CREATE TABLE "triggers" (
	schedule_id INTEGER NOT NULL, 
	host_id INTEGER NOT NULL, 
	cause TEXT NOT NULL, 
	created_at DATETIME NOT NULL, 
	runtime TEXT DEFAULT '' NOT NULL, 
	CONSTRAINT triggers_pk PRIMARY KEY (schedule_id, host_id, cause, runtime), 
	CONSTRAINT triggers_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "triggers" VALUES(1,3,'join','2030-01-01 00:00:26.000000','');
CREATE TABLE troubles (
	host_id INTEGER NOT NULL, 
	subject TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	runtime TEXT NOT NULL, 
	check_name TEXT NOT NULL, 
	cause TEXT NOT NULL, 
	certain BOOLEAN NOT NULL, 
	detail TEXT NOT NULL, 
	weight DOUBLE NOT NULL, 
	finding_id INTEGER, 
	began_at DATETIME NOT NULL, 
	ended_at DATETIME, 
	announced BOOLEAN NOT NULL, 
	due_at DATETIME, 
	told_at DATETIME, 
	damping DOUBLE NOT NULL, 
	CONSTRAINT troubles_pk PRIMARY KEY (host_id, subject), 
	CONSTRAINT troubles_host_id_fk FOREIGN KEY(host_id) REFERENCES hosts (id) ON DELETE CASCADE
);
INSERT INTO "troubles" VALUES(1,'f428652492c24312677d28d95bec3683','untested','default','','8d610b6ee7ba6c70edd4065fc04376e7',1,'the basic cases have not all run in runtime default since its build changed: probe, matmul; the build is now 49cc2bd7',0.0,NULL,'2030-01-01 00:00:26.000000',NULL,0,'2030-01-02 00:00:26.000000',NULL,0.0);
INSERT INTO "troubles" VALUES(3,'f428652492c24312677d28d95bec3683','untested','default','','f1e59dc02a82e7dc98d73ae0de78dfdf',1,'the basic cases have not all run in runtime default: probe, matmul',0.0,NULL,'2030-01-01 00:00:26.000000',NULL,0,'2030-01-02 00:00:26.000000',NULL,0.0);
INSERT INTO "troubles" VALUES(1,'a8a5b9d43b25e1a18c24e34b1b2d7474','slower','default','matmul','d464702326fa0cfe79adca24b7bc3a07',1,'',3.33333981068851814555e-01,1,'2030-01-01 00:00:13.000000',NULL,1,NULL,'2030-01-01 00:05:26.000000',0.0);
INSERT INTO "troubles" VALUES(2,'723e6a360c16ca66ddc8bdf19b1f8364','failing','default','probe','563f1aa15eca1b73c6de03798ebbd873',1,'probe/kernel on cpu: it hung',1.0,2,'2030-01-01 00:00:26.000000',NULL,1,NULL,'2030-01-01 00:05:26.000000',0.0);
INSERT INTO "troubles" VALUES(2,'23fcc5a145cd1088b025f4ce7b242892','reset','','','86efc269dcbcfff96b61166149f633e8',0,'GPU reset begin!',0.0,NULL,'2030-01-01 00:00:26.000000',NULL,1,NULL,'2030-01-01 00:05:26.000000',0.0);
CREATE TABLE workarounds (
	subject TEXT NOT NULL, 
	build TEXT NOT NULL, 
	job TEXT NOT NULL, 
	tries INTEGER NOT NULL, 
	answer TEXT NOT NULL, 
	cured BOOLEAN, 
	CONSTRAINT workarounds_pk PRIMARY KEY (subject)
);
INSERT INTO "workarounds" VALUES('s','b','j',1,'it passes',1);
CREATE TABLE workloads (
	id INTEGER NOT NULL, 
	digest TEXT NOT NULL, 
	check_name TEXT NOT NULL, 
	name TEXT NOT NULL, 
	device TEXT NOT NULL, 
	variant TEXT NOT NULL, 
	runtime TEXT NOT NULL, 
	definition TEXT NOT NULL, 
	host_state TEXT NOT NULL, 
	measurement TEXT NOT NULL, 
	unit TEXT NOT NULL, 
	better TEXT NOT NULL, 
	CONSTRAINT workloads_pk PRIMARY KEY (id), 
	CONSTRAINT workloads_digest_key UNIQUE (digest)
);
INSERT INTO "workloads" VALUES(1,'53f3c01ea1369d9335237063edb856b9','matmul','matmul/bf16/4096','cpu','','default','v1','idle','throughput','FLOP/s','higher');
CREATE INDEX changes_actor_id_ix ON changes (actor, id);
CREATE INDEX tokens_ends_at_ix ON tokens (ends_at);
CREATE INDEX findings_host_id_id_ix ON findings (host_id, id);
CREATE INDEX findings_state_id_ix ON findings (state, id);
CREATE INDEX unended_findings ON findings (host_id) WHERE ended_at IS NULL;
CREATE INDEX kernel_events_host_id_occurred_at_ix ON kernel_events (host_id, occurred_at);
CREATE INDEX kernel_events_kind_occurred_at_ix ON kernel_events (kind, occurred_at);
CREATE INDEX kernel_events_occurred_at_id_ix ON kernel_events (occurred_at, id);
CREATE INDEX labels_name_value_ix ON labels (name, value);
CREATE INDEX series_status_ix ON series (status);
CREATE INDEX series_workload_id_ix ON series (workload_id);
CREATE INDEX stack_history_host_id_id_ix ON stack_history (host_id, id);
CREATE INDEX attempts_host_id_ix ON attempts (host_id);
CREATE UNIQUE INDEX one_open_attempt_a_host ON attempts (host_id) WHERE outcome IS NULL;
CREATE INDEX timings_by_series ON "case_rows" (series_id, attempt_id) WHERE series_id IS NOT NULL;
CREATE INDEX standings_host_id_revision_ix ON standings (host_id, revision);
CREATE INDEX jobs_host_id_state_ix ON jobs (host_id, state);
CREATE INDEX jobs_state_id_ix ON jobs (state, id);
CREATE INDEX jobs_verdict_id_ix ON jobs (verdict, id);
CREATE INDEX jobs_schedule_id_ix ON jobs (schedule, id);
CREATE INDEX jobs_host_id_id_ix ON jobs (host_id, id);
CREATE UNIQUE INDEX one_running_job_a_host ON jobs (host_id) WHERE state = 'running';
CREATE INDEX jobs_schedule_id_host_id_runtime_id_ix ON jobs (schedule_id, host_id, runtime, id);
CREATE UNIQUE INDEX one_unfinished_job_a_schedule_and_runtime ON jobs (schedule_id, host_id, runtime) WHERE ended_at IS NULL;
CREATE INDEX troubles_due_at_ix ON troubles (due_at);
CREATE VIEW case_results AS
    SELECT r.attempt_id, r.position, r.case_id, r.seconds, r.ended_check, r.verdict,
        coalesce((
    SELECT coalesce(substr(b.rest, 1, t.base_length), '') || t.rest
    FROM case_texts t
    LEFT JOIN case_texts b ON b.attempt_id = t.attempt_id AND b.number = t.base
    WHERE t.attempt_id = r.attempt_id AND t.number = r.message_number
), r.message) AS message,
        CASE WHEN r.details IS NOT NULL THEN (
        SELECT json_group_object(d.key, CASE d.type WHEN 'text' THEN d.value ELSE 
    replace(
        replace((
    SELECT coalesce(substr(b.rest, 1, t.base_length), '') || t.rest
    FROM case_texts t
    LEFT JOIN case_texts b ON b.attempt_id = t.attempt_id AND b.number = t.base
    WHERE t.attempt_id = r.attempt_id AND t.number = d.value
), char(1), (SELECT name FROM cases WHERE id = r.case_id)),
        char(2), coalesce((
    SELECT coalesce(substr(b.rest, 1, t.base_length), '') || t.rest
    FROM case_texts t
    LEFT JOIN case_texts b ON b.attempt_id = t.attempt_id AND b.number = t.base
    WHERE t.attempt_id = r.attempt_id AND t.number = r.message_number
), r.message)
    )
 END)
        FROM json_each(r.details) d
    ) END AS details,
        r.conditions, r.definition, r.telemetry, r.series_id
    FROM case_rows r;
CREATE INDEX findings_to_look_up ON findings (kind, host_id) WHERE ended_at IS NULL AND looked_up IS NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',28);
INSERT INTO "sqlite_sequence" VALUES('series',2);
INSERT INTO "sqlite_sequence" VALUES('findings',2);
INSERT INTO "sqlite_sequence" VALUES('quarantines',1);
INSERT INTO "sqlite_sequence" VALUES('known_issues',1);
INSERT INTO "sqlite_sequence" VALUES('changes',1);
INSERT INTO "sqlite_sequence" VALUES('tokens',2);
INSERT INTO "sqlite_sequence" VALUES('schedules',1);
INSERT INTO "sqlite_sequence" VALUES('outbox',2);
COMMIT;
