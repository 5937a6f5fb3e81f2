# The simulated arm at the conveyor. docs/robot-file.md explains every key.
version: 1

streams:
  camera:
    type: image
    topic: camera/image_raw
    crop: [48, 48, 192, 192]
    size: [96, 96]
    count: 3
    spacing_s: 0.25
  pose:
    type: pose
    topic: current_pose
    count: 2
  gripper:
    type: joints
    topic: joint_states
    names: [finger_left]
    scale: 2  # converts one finger's position to the width
  wrench:
    type: wrench
    topic: wrench
    observe: false  # for the force limit only

arms:
  arm:
    action: pose
    state: pose
    force: [wrench]
    controller:
      preset: pose_topic
      topic: target_pose
      frame: world
      rate_hz: 100
      actuation_lag_s: 0.08
    gripper:
      state: gripper
      topic: target_gripper
      width_m: [0, 0.108]
    home: {position_m: [0.309, 0.24, 0.532], quat_xyzw: [-0.686, -0.712, 0.055, 0.138], width_m: 0.1}
    # Far faster than a first run on hardware should be: the cube moves at up to 0.375 m/s.
    limits:
      workspace_m: {x: [0.05, 0.6], y: [-0.36, 0.72], z: [0.247, 0.6]}
      speed_m_per_s: 0.9
      acceleration_m_per_s2: 6
      distance_m: 0.25
      speed_rad_per_s: 1.5
      acceleration_rad_per_s2: 15
      distance_rad: 0.6
      force_n: 150
      torque_nm: 25
