-- A database as format 1 writes it. Never edit: it stands for what users have stored.
BEGIN TRANSACTION;
CREATE TABLE bookings (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            uid INTEGER NOT NULL,
            user TEXT NOT NULL,
            token TEXT NOT NULL,
            grants TEXT NOT NULL,
            starts REAL NOT NULL,
            ends REAL NOT NULL
        );
INSERT INTO "bookings" VALUES(1,0,'root','0 f841edb48b121e5029ceda3d','[{"index": 1, "uuid": "GPU-996ad860-2a9a-504f-8861-aeafd0b2ae29", "mig": null, "name": "NVIDIA GeForce RTX 3090", "memory_mib": null}]',3786912000.0,3786915600.0);
CREATE TABLE events (
            id INTEGER PRIMARY KEY,
            time REAL NOT NULL,
            actor INTEGER,
            action TEXT NOT NULL,
            job INTEGER,
            reason TEXT
        );
INSERT INTO "events" VALUES(1,1.79819359080043888088e+09,0,'batch',1,NULL);
INSERT INTO "events" VALUES(2,1.79819359080202651021e+09,NULL,'start',1,NULL);
INSERT INTO "events" VALUES(3,1.79819359082327485084e+09,NULL,'done',1,NULL);
INSERT INTO "events" VALUES(4,1.79819359088984632487e+09,0,'batch',2,NULL);
INSERT INTO "events" VALUES(5,1.79819359089375352856e+09,NULL,'start',2,NULL);
INSERT INTO "events" VALUES(6,1798193590.90417,NULL,'failed',2,'exit code 3');
INSERT INTO "events" VALUES(7,1.79819359097351503368e+09,0,'batch',3,NULL);
INSERT INTO "events" VALUES(8,1.79819359097751784327e+09,NULL,'start',3,NULL);
INSERT INTO "events" VALUES(9,1.79819359106705546373e+09,0,'batch',4,NULL);
INSERT INTO "events" VALUES(10,1.79819359111132860183e+09,0,'batch',5,NULL);
INSERT INTO "events" VALUES(11,1.79819359119519495962e+09,0,'book',NULL,'booking 1, root');
INSERT INTO "events" VALUES(12,1.79819359123759722708e+09,0,'pause',NULL,NULL);
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "facts" VALUES('paused','true');
INSERT INTO "facts" VALUES('history','{"used_gpu_s": {"root": 0.036230078833341395}, "last_start": {"root": 1798193590.9771092}, "typical_s": {"root finished": 0.020513057708740234}, "longest_s": 0.020513057708740234, "last_turn_was_overdue": false, "as_of": 1798193591.194495}');
CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            submission INTEGER NOT NULL,
            name TEXT,
            command TEXT NOT NULL,
            summary TEXT NOT NULL,
            argv TEXT,
            inside INTEGER,
            state TEXT NOT NULL,
            held_by INTEGER,
            ready REAL,
            attempt INTEGER NOT NULL,
            retried INTEGER NOT NULL,
            boot_id TEXT,
            started REAL,
            started_uptime_s REAL,
            ended REAL,
            exit_code INTEGER,
            peak_memory_mib INTEGER,
            mean_utilization_pct REAL,
            details TEXT,
            log_bytes INTEGER NOT NULL DEFAULT 0
        );
INSERT INTO "jobs" VALUES(1,1,'finished','true','true','["true"]',NULL,'done',NULL,1.79819359079983520505e+09,1,0,'00000000-0000-4000-8000-000000000000',1.79819359080157089234e+09,5045.513324898,1.79819359082208395008e+09,0,NULL,NULL,'{"grants": [{"index": 1, "uuid": "GPU-996ad860-2a9a-504f-8861-aeafd0b2ae29", "mig": null, "name": "NVIDIA GeForce RTX 3090", "memory_mib": null}], "reason": null, "keeper": [7451, 504552, "00000000-0000-4000-8000-000000000000"], "leader": [7452, 504552, "00000000-0000-4000-8000-000000000000"], "cgroups": []}',0);
INSERT INTO "jobs" VALUES(2,2,'broken','sh -c ''exit 3''','sh -c exit 3','["sh", "-c", "exit 3"]',NULL,'failed',NULL,1.79819359088960886001e+09,1,0,'00000000-0000-4000-8000-000000000000',1.79819359089332127567e+09,5045.605045308,1.79819359090300703047e+09,3,NULL,NULL,'{"grants": [{"index": 0, "uuid": "GPU-bf428e1d-f221-55de-a77f-a61755a4d727", "mig": null, "name": "NVIDIA GeForce RTX 3090", "memory_mib": null}], "reason": {"code": "exit", "text": "exit code 3", "advice": ""}, "keeper": [7458, 504560, "00000000-0000-4000-8000-000000000000"], "leader": [7460, 504560, "00000000-0000-4000-8000-000000000000"], "cgroups": []}',0);
INSERT INTO "jobs" VALUES(3,3,'interrupted','sleep 600','sleep 600','["sleep", "600"]',NULL,'running',NULL,1.79819359097325730321e+09,1,0,'00000000-0000-4000-8000-000000000000',1.79819359097710919381e+09,5045.688808128,NULL,NULL,NULL,NULL,'{"grants": [{"index": 0, "uuid": "GPU-bf428e1d-f221-55de-a77f-a61755a4d727", "mig": null, "name": "NVIDIA GeForce RTX 3090", "memory_mib": 4096}], "reason": null, "keeper": [7467, 504569, "00000000-0000-4000-8000-000000000000"], "leader": [7468, 504569, "00000000-0000-4000-8000-000000000000"], "cgroups": []}',0);
INSERT INTO "jobs" VALUES(4,4,'held','printenv WORD','printenv WORD','["printenv", "WORD"]',NULL,'queued',0,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0);
INSERT INTO "jobs" VALUES(5,5,'dependent','true','true','["true"]',NULL,'queued',NULL,NULL,0,0,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,0);
CREATE TABLE submissions (
            id INTEGER PRIMARY KEY,
            uid INTEGER NOT NULL,
            user TEXT NOT NULL,
            token TEXT NOT NULL,
            kind TEXT NOT NULL,
            submitted REAL NOT NULL,
            request TEXT NOT NULL,
            launch TEXT,
            UNIQUE (uid, token)
        );
INSERT INTO "submissions" VALUES(1,0,'root','f0dcdd7dbf210f829cc67fd0','batch',1.79819359079983520505e+09,'{"gpus": 1, "gpu_ids": ["1"], "memory_mib": null, "memory_pct": null, "cpus": null, "ram_mib": null, "time_s": null, "priority": "normal", "wait": true, "cpu_fallback": false, "retries": 0, "after": [], "at": null}','{"environment": {"PATH": "/usr/bin:/bin", "WORD": "kept"}, "folder": "/", "umask": 18, "gid": 0, "limits": [[-1, -1], [-1, -1], [-1, -1], [8388608, -1], [0, -1]]}');
INSERT INTO "submissions" VALUES(2,0,'root','a991fbd903239d3155a6992c','batch',1.79819359088960886001e+09,'{"gpus": 1, "gpu_ids": [], "memory_mib": null, "memory_pct": null, "cpus": null, "ram_mib": null, "time_s": null, "priority": "normal", "wait": true, "cpu_fallback": false, "retries": 0, "after": [], "at": null}','{"environment": {"PATH": "/usr/bin:/bin", "WORD": "kept"}, "folder": "/", "umask": 18, "gid": 0, "limits": [[-1, -1], [-1, -1], [-1, -1], [8388608, -1], [0, -1]]}');
INSERT INTO "submissions" VALUES(3,0,'root','b5194cff18b998b2703ffcd7','batch',1.79819359097325730321e+09,'{"gpus": 1, "gpu_ids": [], "memory_mib": 4096, "memory_pct": null, "cpus": null, "ram_mib": null, "time_s": null, "priority": "normal", "wait": true, "cpu_fallback": false, "retries": 0, "after": [], "at": null}','{"environment": {"PATH": "/usr/bin:/bin", "WORD": "kept"}, "folder": "/", "umask": 18, "gid": 0, "limits": [[-1, -1], [-1, -1], [-1, -1], [8388608, -1], [0, -1]]}');
INSERT INTO "submissions" VALUES(4,0,'root','352f84f4eca2d1eebd6d583d','batch',1.79819359106680226332e+09,'{"gpus": 1, "gpu_ids": [], "memory_mib": null, "memory_pct": null, "cpus": null, "ram_mib": null, "time_s": 3600.0, "priority": "high", "wait": true, "cpu_fallback": false, "retries": 0, "after": [], "at": null}','{"environment": {"PATH": "/usr/bin:/bin", "WORD": "kept"}, "folder": "/", "umask": 18, "gid": 0, "limits": [[-1, -1], [-1, -1], [-1, -1], [8388608, -1], [0, -1]]}');
INSERT INTO "submissions" VALUES(5,0,'root','b1037cbdc8c0c60ba694e65a','batch',1.79819359111109375957e+09,'{"gpus": 1, "gpu_ids": [], "memory_mib": null, "memory_pct": null, "cpus": null, "ram_mib": null, "time_s": null, "priority": "normal", "wait": true, "cpu_fallback": false, "retries": 0, "after": [4], "at": null}','{"environment": {"PATH": "/usr/bin:/bin", "WORD": "kept"}, "folder": "/", "umask": 18, "gid": 0, "limits": [[-1, -1], [-1, -1], [-1, -1], [8388608, -1], [0, -1]]}');
CREATE INDEX jobs_by_submission ON jobs (submission);
CREATE INDEX jobs_by_state ON jobs (state);
CREATE INDEX jobs_by_end ON jobs (ended) WHERE ended IS NOT NULL;
CREATE INDEX jobs_by_name ON jobs (name) WHERE name IS NOT NULL;
CREATE INDEX events_by_time ON events (time);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',5);
INSERT INTO "sqlite_sequence" VALUES('bookings',1);
COMMIT;
