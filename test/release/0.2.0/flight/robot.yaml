version: 1
streams:
  camera:
    type: image
    topic: /camera/image_raw
    crop: [12, 12, 48, 48]
    size: [32, 32]
    count: 3
    spacing_s: 0.25
    max_age_s: 1.0
  pose: {type: pose, topic: /current_pose, max_age_s: 1.0}
  gripper:
    type: joints
    topic: /joint_states
    names: [finger_left]
    scale: 2
    max_age_s: 1.0
  wrench: {type: wrench, topic: /wrench, max_age_s: 1.0}
arms:
  arm:
    action: pose
    state: pose
    force: [wrench]
    controller: {preset: pose_topic, topic: /target_pose, frame: world, rate_hz: 
        100, actuation_lag_s: 0.08}
    gripper:
      state: gripper
      topic: /target_gripper
      width_m: [0, 0.108]
    limits:
      workspace_m:
        x: [0.05, 0.6]
        y: [-0.36, 0.72]
        z: [0.35, 0.6]
      speed_m_per_s: 0.9
      acceleration_m_per_s2: 6
      distance_m: 0.25
      speed_rad_per_s: 1.5
      acceleration_rad_per_s2: 15
      distance_rad: 0.6
      force_n: 150
      torque_nm: 25
    home:
      position_m: [0.31, 0.2, 0.5]
      quat_xyzw: [-0.686, -0.712, 0.055, 0.138]
    operator:
      commands: {topic: leader/pose, type: geometry_msgs/msg/PoseStamped}
policy: {server_timeout_s: 1.0, check_scene: false}
takeover: {topic: pedal}
